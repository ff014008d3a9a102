"""Runs batches of cells: precision, chunks, devices, workers and the run folder."""
