"""The functions that users call: they validate, batch, and return labelled NumPy data."""
