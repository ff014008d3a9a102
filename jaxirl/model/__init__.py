"""Dynamics, MDPs and demonstrations, validated on the host."""
