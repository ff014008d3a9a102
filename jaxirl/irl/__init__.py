"""Inverse reinforcement learning methods, as kernels behind one protocol."""
