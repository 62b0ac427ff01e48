"""The tutor. A curriculum is a trigger, which selects prompts, and an edit, which changes them."""

from streamrl.tutoring.cases import Case, Examination, Outcome, Visit

__all__ = ["Case", "Examination", "Outcome", "Visit"]
