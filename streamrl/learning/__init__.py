"""GRPO: the loss, and the trainer that applies it."""
