"""The engine that runs a transformers model inside the worker."""
