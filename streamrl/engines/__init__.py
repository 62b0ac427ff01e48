"""Engines run models for the workers: a sampler for the policy, an advisor for the judge or the tutor."""
