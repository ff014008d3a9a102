"""The papers' experiments, set beside their published figures."""
