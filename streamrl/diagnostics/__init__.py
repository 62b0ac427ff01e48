"""Trying a judge or a tutor on a sample, before a run depends on it."""
