"""Bringing a run's prompts into line with today's reward, by new revisions."""

from msgspec.structs import replace

from streamrl.rewards.rubrics import on_scale_of
from streamrl.store import history, jobs, training
from streamrl.store.database import Transaction

REASON = "its constraints' weights were brought to the scale of its own rubric"


def rescale_constraints(tx: Transaction) -> None:
    """Under version 1 of the reward, a tutor's weights were out of 100 whatever the prompt's own were."""
    for prompt_id, number in history.latest_revisions(tx, history.prompt_ids(tx, "train")).items():
        if not number:
            continue
        revision = history.revision_at(tx, prompt_id, number)
        base = revision.base_rubric
        if (rubric := base + on_scale_of(base, revision.rubric[len(base) :])) != revision.rubric:
            rescaled = replace(
                revision, number=number + 1, rubric=rubric, edit="rescale", constraint=None, reason=REASON
            )
            history.add_revision(tx, rescaled, max(training.version(tx) + 1, jobs.next_open_step(tx, prompt_id)), None)
