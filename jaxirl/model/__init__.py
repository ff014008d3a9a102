"""Transition dynamics and their storage. States and actions are numbers here."""
