"""Backups, evaluation, optimal and soft values, occupancies and sampling. Arrays are `[A, S]`."""
