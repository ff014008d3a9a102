"""`solve`, `evaluate` and `occupancy`."""
