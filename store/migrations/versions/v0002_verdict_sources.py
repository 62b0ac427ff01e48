"""Each verdict says who gave it, and each run says which version of the reward it has had."""

import re
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

CUT_OFF_GUARD = "Does the response end within its token limit?"

CRITERION_SCORES = """
    SELECT v.run_id, j.purpose, j.prompt_id, j.revision, j.step, v.job_key, v.response, v.position, v.criterion,
           v.weight, v.score, v.reason, v.failure, v.source
    FROM verdicts v JOIN jobs j ON j.run_id = v.run_id AND j.job_key = v.job_key
"""
MARK_CHECK = """
    UPDATE verdicts SET source = 'check'
    WHERE run_id = :run_id AND position = :position AND criterion = :criterion AND job_key IN (
        SELECT job_key FROM jobs WHERE run_id = :run_id AND prompt_id = :prompt_id AND revision = :revision
    )
"""


def upgrade() -> None:
    connection = op.get_bind()
    op.add_column("verdicts", sa.Column("source", sa.Text, nullable=False, server_default="judge"))
    _mark_checks(connection)
    if connection.dialect.name == "sqlite":
        op.execute("DROP VIEW criterion_scores")
        op.execute(f"CREATE VIEW criterion_scores AS {CRITERION_SCORES}")
    else:
        # Replacing the view keeps its grants, and the views that users have built on it.
        op.execute(f"CREATE OR REPLACE VIEW criterion_scores AS {CRITERION_SCORES}")
    runs = sa.table("runs", sa.column("run_id"), sa.column("settings", sa.JSON), sa.column("config", sa.JSON))
    for run_id, settings, config in connection.execute(sa.select(runs)).all():
        values = {"settings": settings | {"reward": 1}, "config": _renamed(config)}
        connection.execute(runs.update().where(runs.c.run_id == run_id).values(values))


def _renamed(config: dict[str, Any]) -> dict[str, Any]:
    """`eval` and `fork` read the stored config. Runs of the paper's presets are those with the guards off."""
    templates = re.sub(r"(?<=streamrl/presets/)templates$", "smoke/templates", config["run.templates"])
    return config | {"run.templates": templates, "judge.paper_reward": not config["judge.guards"]}


def _mark_checks(connection: sa.Connection) -> None:
    # The rubrics are read in Python, since PostgreSQL's JSON operators refuse a text that holds NUL.
    rubrics = sa.text("SELECT run_id, prompt_id, revision, rubric FROM prompt_revisions").columns(rubric=sa.JSON)
    checks = [
        {"run_id": run_id, "prompt_id": prompt_id, "revision": number, "position": position}
        | {"criterion": criterion["criterion"].replace("\0", "\ufffd")}
        for run_id, prompt_id, number, rubric in connection.execute(rubrics)
        for position, criterion in enumerate(rubric)
        if criterion.get("check")
    ]
    if checks:
        connection.execute(sa.text(MARK_CHECK), checks)
    connection.execute(sa.text("UPDATE verdicts SET source = 'check' WHERE criterion = :text"), {"text": CUT_OFF_GUARD})
