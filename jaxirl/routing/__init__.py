"""Planning for many goals on one model."""
