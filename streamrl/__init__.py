"""Online RL for instruction following, with rubric rewards and a tutor."""
