"""`fit`, `cross_validate`, `score` and `transfer`."""
