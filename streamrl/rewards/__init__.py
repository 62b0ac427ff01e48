"""From a prompt's rubric and a group's answers to their rewards. docs/rewards.md has the rules."""
