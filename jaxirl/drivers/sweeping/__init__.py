"""`sweep`: its cells, and its result."""
