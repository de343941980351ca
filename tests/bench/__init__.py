"""Benchmarks: `make bench`. Each figure is a ratio between two things that are measured in turns, in one run."""
