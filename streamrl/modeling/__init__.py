"""Running a transformers model over packed tokens. The learner and the local engine share this."""
