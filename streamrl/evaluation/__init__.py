"""Measuring a model on benchmarks, and comparing the results."""
