"""`explore` against a simulation, and `Explorer` by hand."""
