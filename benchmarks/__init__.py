"""Speed and accuracy against outside tools. Run `python -m benchmarks --help`."""
