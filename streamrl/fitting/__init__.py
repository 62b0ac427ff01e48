"""Fine-tuning on examples: a rubric writer, a verifier, and the distillation baseline."""
