"""Run each from the repository's root, as in `python -m benchmarks.cpu_step PROMPTS`."""
