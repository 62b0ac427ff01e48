"""Whether the tutor helps: real GRPO through the real pipeline, on tasks that code can check."""
