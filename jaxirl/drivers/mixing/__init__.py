"""Logs of several agents or intentions."""
