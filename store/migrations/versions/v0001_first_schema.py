"""The first schema: tables, the triggers that keep history append-only, and the views."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

HISTORY_KEYS = {
    "prompt_revisions": ["run_id prompt_id revision"],
    "examinations": ["run_id job_key", "run_id round prompt_id"],
}

VIEWS = {
    "trained_groups": """
        SELECT run_id, epoch, prompt_id, revision, step, policy_version, step - 1 - policy_version AS lag,
               reward_mean, reward_std, base_reward_mean, base_reward_std, constraint_reward_mean, constraints,
               job_key
        FROM jobs WHERE purpose = 'train' AND stage = 'done'
    """,
    "prompt_lineage": """
        SELECT r.run_id, r.prompt_id, r.revision, r.edit, r.constraint_text, r.prompt_text, r.rubric, r.step,
               r.policy_version, r.reason,
               (SELECT count(*) {visits}) AS visits,
               (SELECT avg(reward_mean) {visits}) AS reward_mean,
               (SELECT avg(reward_std) {visits}) AS reward_std
        FROM prompt_revisions r JOIN prompts p ON p.run_id = r.run_id AND p.prompt_id = r.prompt_id
        WHERE p.split = 'train'
    """.replace(
        "{visits}",
        "FROM trained_groups g WHERE g.run_id = r.run_id AND g.prompt_id = r.prompt_id AND g.revision = r.revision",
    ),
    "tutor_rounds": """
        SELECT run_id, round, min(step) AS step, count(*) AS examined,
               count(*) FILTER (WHERE outcome = 'modified') AS modified,
               count(*) FILTER (WHERE outcome = 'declined') AS declined,
               count(*) FILTER (WHERE outcome = 'refused') AS refused,
               count(*) FILTER (WHERE outcome = 'retired') AS retired,
               count(*) FILTER (WHERE outcome = 'failed') AS failed,
               CAST(count(*) FILTER (WHERE outcome = 'modified') AS DOUBLE PRECISION)
                   / nullif(count(*) FILTER (WHERE outcome <> 'failed'), 0) AS modification_rate
        FROM examinations GROUP BY run_id, round
    """,
    "tutor_examinations": """
        SELECT e.run_id, e.prompt_id, e.revision, e.round, e.step, j.policy_version, e.outcome, e.reasoning,
               e.constraint_text, e.reason, e.response_a, e.response_b
        FROM examinations e JOIN jobs j ON j.run_id = e.run_id AND j.job_key = e.job_key
    """,
    "criterion_scores": """
        SELECT v.run_id, j.purpose, j.prompt_id, j.revision, j.step, v.job_key, v.response, v.position, v.criterion,
               v.weight, v.score, v.reason, v.failure
        FROM verdicts v JOIN jobs j ON j.run_id = v.run_id AND j.job_key = v.job_key
    """,
    "training_steps": """
        SELECT run_id, step, epoch, trained_groups, reward_mean, reward_variance, flat_fraction, truncated_fraction,
               lag, kl, entropy, clip_fraction, sampler_mismatch, loss, grad_norm, learning_rate, tokens, updates,
               skipped_updates, base_reward, constraint_reward, constraint_depth, artefact_fraction, seconds,
               idle_seconds, created_at
        FROM steps
    """,
    # The + 0 keeps SQLite from reading every job just to have them in order.
    "heldout_rewards": """
        SELECT run_id, step + 0 AS version, max(policy_version) AS sampled_by, count(*) AS prompts,
               count(reward_mean) AS scored, avg(reward_mean) AS reward_mean
        FROM jobs WHERE purpose = 'evaluate' AND stage IN ('done', 'dropped') GROUP BY run_id, step + 0
    """,
}


def upgrade() -> None:
    _create_tables()
    if op.get_bind().dialect.name == "sqlite":
        _protect_history_in_sqlite()
    else:
        _protect_history_in_postgres()
    for name, query in VIEWS.items():
        op.execute(f"CREATE VIEW {name} AS {query}")


def _protect_history_in_sqlite() -> None:
    for table, keys in HISTORY_KEYS.items():
        refuse = f"BEGIN SELECT RAISE(ABORT, '{table} is append-only'); END"
        for action in ("UPDATE", "DELETE"):
            op.execute(f"CREATE TRIGGER {table}_no_{action.lower()} BEFORE {action} ON {table} {refuse}")
        # INSERT OR REPLACE deletes the old row without firing a delete trigger.
        matches = (" AND ".join(f"{column} = NEW.{column}" for column in key.split()) for key in keys)
        taken = " OR ".join(f"EXISTS (SELECT 1 FROM {table} WHERE {match})" for match in matches)
        op.execute(f"CREATE TRIGGER {table}_no_replace BEFORE INSERT ON {table} WHEN {taken} {refuse}")


def _protect_history_in_postgres() -> None:
    op.execute(
        "CREATE FUNCTION streamrl_refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        "RAISE EXCEPTION USING MESSAGE = TG_TABLE_NAME || ' is append-only', ERRCODE = 'restrict_violation'; END $$"
    )
    for table in HISTORY_KEYS:
        op.execute(
            f"CREATE TRIGGER {table}_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON {table} "
            "FOR EACH STATEMENT EXECUTE FUNCTION streamrl_refuse()"
        )


def _create_tables() -> None:
    op.create_table(
        "runs",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("settings", sa.JSON, nullable=False),
        sa.Column("config", sa.JSON, nullable=False),
        sa.Column("start_digest", sa.Text),
        sa.Column("planned_steps", sa.Integer, nullable=False),
        sa.Column("planned_groups", sa.BigInteger, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("run_id"),
    )
    op.create_table(
        "batches",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("step", sa.Integer, nullable=False),
        sa.Column("job_keys", sa.JSON, nullable=False),
        sa.Column("planned", sa.Integer, nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"]),
        sa.PrimaryKeyConstraint("run_id", "step"),
    )
    op.create_table(
        "checkpoints",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("step", sa.Integer, nullable=False),
        sa.Column("folder", sa.Text, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"]),
        sa.PrimaryKeyConstraint("run_id", "step"),
    )
    op.create_table(
        "heartbeats",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("process", sa.Text, nullable=False),
        sa.Column("roles", sa.JSON, nullable=False),
        sa.Column("metrics_url", sa.Text, nullable=False),
        sa.Column("engines", sa.JSON, nullable=False),
        sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"]),
        sa.PrimaryKeyConstraint("run_id", "process"),
    )
    op.create_table(
        "leases",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"]),
        sa.PrimaryKeyConstraint("run_id", "role"),
    )
    op.create_table(
        "prompts",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("prompt_id", sa.Text, nullable=False),
        sa.Column("split", sa.Text, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("first_epoch", sa.Integer, nullable=False),
        sa.Column("messages", sa.JSON, nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"]),
        sa.PrimaryKeyConstraint("run_id", "prompt_id"),
        sa.UniqueConstraint("run_id", "split", "position", name="prompts_in_order"),
    )
    op.create_table(
        "setting_changes",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("setting", sa.Text, nullable=False),
        sa.Column("old_value", sa.JSON, nullable=False),
        sa.Column("new_value", sa.JSON, nullable=False),
        sa.Column("after_step", sa.Integer, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"]),
        sa.PrimaryKeyConstraint("run_id", "number"),
    )
    op.create_table(
        "steps",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("step", sa.Integer, nullable=False),
        sa.Column("epoch", sa.Integer, nullable=False),
        sa.Column("trained_groups", sa.Integer, nullable=False),
        sa.Column("reward_mean", sa.Double),
        sa.Column("reward_variance", sa.Double),
        sa.Column("flat_fraction", sa.Double),
        sa.Column("truncated_fraction", sa.Double),
        sa.Column("lag", sa.Double),
        sa.Column("base_reward", sa.Double),
        sa.Column("constraint_reward", sa.Double),
        sa.Column("constraint_depth", sa.Double),
        sa.Column("artefact_fraction", sa.Double),
        sa.Column("tokens", sa.Integer, nullable=False),
        sa.Column("updates", sa.Integer, nullable=False),
        sa.Column("skipped_updates", sa.Integer, nullable=False),
        sa.Column("learning_rate", sa.Double, nullable=False),
        sa.Column("loss", sa.Double, nullable=False),
        sa.Column("kl", sa.Double, nullable=False),
        sa.Column("entropy", sa.Double, nullable=False),
        sa.Column("clip_fraction", sa.Double, nullable=False),
        sa.Column("grad_norm", sa.Double, nullable=False),
        sa.Column("sampler_mismatch", sa.Double, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("idle_seconds", sa.Double, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"]),
        sa.PrimaryKeyConstraint("run_id", "step"),
    )
    op.create_table(
        "versions",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("folder", sa.Text, nullable=False),
        sa.Column("snapshot", sa.Text),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"]),
        sa.PrimaryKeyConstraint("run_id", "version"),
    )
    op.create_table(
        "jobs",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("job_key", sa.Text, nullable=False),
        sa.Column("purpose", sa.Text, nullable=False),
        sa.Column("prompt_id", sa.Text, nullable=False),
        sa.Column("step", sa.Integer, nullable=False),
        sa.Column("epoch", sa.Integer),
        sa.Column("round", sa.Integer),
        sa.Column("revision", sa.Integer),
        sa.Column("route", sa.Text),
        sa.Column("stage", sa.Text, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("policy_version", sa.Integer),
        sa.Column("reward_mean", sa.Double),
        sa.Column("reward_std", sa.Double),
        sa.Column("base_reward_mean", sa.Double),
        sa.Column("base_reward_std", sa.Double),
        sa.Column("constraint_reward_mean", sa.Double),
        sa.Column("reward_gap", sa.Double),
        sa.Column("artefact_fraction", sa.Double),
        sa.Column("constraints", sa.Integer),
        sa.Column("updated_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["run_id", "prompt_id"], ["prompts.run_id", "prompts.prompt_id"]),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"]),
        sa.PrimaryKeyConstraint("run_id", "job_key"),
        sa.UniqueConstraint("run_id", "prompt_id", "purpose", "epoch", name="jobs_once_an_epoch"),
    )
    op.create_index("jobs_by_revision", "jobs", ["run_id", "prompt_id", "revision", "purpose", "stage"])
    op.create_index("jobs_by_stage", "jobs", ["run_id", "stage", "purpose", "step"])
    op.create_index("jobs_by_step", "jobs", ["run_id", "step"])
    op.create_table(
        "prompt_revisions",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("prompt_id", sa.Text, nullable=False),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("edit", sa.Text, nullable=False),
        sa.Column("constraint_text", sa.Text),
        sa.Column("prompt_text", sa.Text, nullable=False),
        sa.Column("messages", sa.JSON, nullable=False),
        sa.Column("rubric", sa.JSON, nullable=False),
        sa.Column("constraints", sa.JSON, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("step", sa.Integer, nullable=False),
        sa.Column("policy_version", sa.Integer),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["run_id", "prompt_id"], ["prompts.run_id", "prompts.prompt_id"]),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"]),
        sa.PrimaryKeyConstraint("run_id", "prompt_id", "revision"),
    )
    op.create_index("prompt_revisions_by_step", "prompt_revisions", ["run_id", "step"])
    op.create_table(
        "examinations",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("job_key", sa.Text, nullable=False),
        sa.Column("prompt_id", sa.Text, nullable=False),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("round", sa.Integer, nullable=False),
        sa.Column("step", sa.Integer, nullable=False),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("reasoning", sa.Text),
        sa.Column("constraint_text", sa.Text),
        sa.Column("reason", sa.Text),
        sa.Column("response_a", sa.Text),
        sa.Column("response_b", sa.Text),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["run_id", "job_key"], ["jobs.run_id", "jobs.job_key"]),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"]),
        sa.PrimaryKeyConstraint("run_id", "job_key"),
        sa.UniqueConstraint("run_id", "round", "prompt_id", name="examinations_once_a_round"),
    )
    op.create_index("examinations_by_prompt", "examinations", ["run_id", "prompt_id", "outcome"])
    op.create_index("examinations_by_round", "examinations", ["run_id", "round", "outcome", "step"])
    op.create_table(
        "responses",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("job_key", sa.Text, nullable=False),
        sa.Column("response", sa.Integer, nullable=False),
        sa.Column("text", sa.Text, nullable=False),
        sa.Column("answer", sa.Text, nullable=False),
        sa.Column("tokens", sa.Integer, nullable=False),
        sa.Column("truncated", sa.Boolean, nullable=False),
        sa.Column("reward", sa.Double),
        sa.ForeignKeyConstraint(["run_id", "job_key"], ["jobs.run_id", "jobs.job_key"]),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"]),
        sa.PrimaryKeyConstraint("run_id", "job_key", "response"),
    )
    op.create_table(
        "token_payloads",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("job_key", sa.Text, nullable=False),
        sa.Column("step", sa.Integer, nullable=False),
        sa.Column("payload", sa.LargeBinary, nullable=False),
        sa.ForeignKeyConstraint(["run_id", "job_key"], ["jobs.run_id", "jobs.job_key"]),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"]),
        sa.PrimaryKeyConstraint("run_id", "job_key"),
    )
    op.create_table(
        "verdicts",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("job_key", sa.Text, nullable=False),
        sa.Column("response", sa.Integer, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("criterion", sa.Text, nullable=False),
        sa.Column("weight", sa.Double, nullable=False),
        sa.Column("score", sa.Double),
        sa.Column("reason", sa.Text),
        sa.Column("failure", sa.Text),
        sa.ForeignKeyConstraint(["run_id", "job_key"], ["jobs.run_id", "jobs.job_key"]),
        sa.ForeignKeyConstraint(["run_id"], ["runs.run_id"]),
        sa.PrimaryKeyConstraint("run_id", "job_key", "response", "position"),
    )
