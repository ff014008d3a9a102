"""Models, logs and results on disk."""
