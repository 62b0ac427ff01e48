"""Criteria that code can score exactly. Ids and arguments are IFEval's."""

from streamrl.checks.catalog import IFEVAL_RULES, RULES, Check
from streamrl.checks.compatibility import compatible
from streamrl.checks.rule import Rule

__all__ = ["IFEVAL_RULES", "RULES", "Check", "Rule", "compatible"]
