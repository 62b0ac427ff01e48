"""Checks and timings on one GPU, with random weights in Qwen3's shapes. Nothing is downloaded."""
