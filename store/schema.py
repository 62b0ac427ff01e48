"""The tables. Triggers and views live in the migrations, and docs/store.md describes all three."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
    column,
    table,
)

REVISION = "0002"


class Prose(TypeDecorator[str]):
    """Text from a user or a model. PostgreSQL cannot hold NUL, so both databases get U+FFFD in its place."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        return value and value.replace("\0", "\ufffd")


metadata = MetaData()


def now() -> datetime:
    return datetime.now(UTC)


def seconds_since(moment: datetime) -> float:
    # SQLite forgets the time zone, which is always UTC.
    return (now() - moment.replace(tzinfo=moment.tzinfo or UTC)).total_seconds()


def _run_table(name: str, *items: Any) -> Table:
    return Table(name, metadata, Column("run_id", Text, ForeignKey("runs.run_id"), primary_key=True), *items)


def _key(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _created_at() -> Column[datetime]:
    return Column("created_at", DateTime(timezone=True), nullable=False, default=now)


def _of_job() -> tuple[Any, ...]:
    return _key("job_key", Text), ForeignKeyConstraint(["run_id", "job_key"], ["jobs.run_id", "jobs.job_key"])


def _of_prompt() -> ForeignKeyConstraint:
    return ForeignKeyConstraint(["run_id", "prompt_id"], ["prompts.run_id", "prompts.prompt_id"])


runs = Table(
    "runs",
    metadata,
    _key("run_id", Text),
    _required("settings", JSON),
    _required("config", JSON),
    Column("start_digest", Text),
    _required("planned_steps", Integer),
    _required("planned_groups", BigInteger),
    _required("state", Text),
    Column("reason", Prose),
    _created_at(),
)

leases = _run_table("leases", _key("role", Text), _required("number", Integer))

setting_changes = _run_table(
    "setting_changes",
    _key("number", Integer),
    _required("setting", Text),
    _required("old_value", JSON),
    _required("new_value", JSON),
    _required("after_step", Integer),
    _created_at(),
)

prompts = _run_table(
    "prompts",
    _key("prompt_id", Text),
    _required("split", Text),
    _required("position", Integer),
    _required("first_epoch", Integer),
    _required("messages", JSON),
    UniqueConstraint("run_id", "split", "position", name="prompts_in_order"),
)

prompt_revisions = _run_table(
    "prompt_revisions",
    _key("prompt_id", Text),
    _key("revision", Integer),
    _required("edit", Text),
    Column("constraint_text", Prose),
    _required("prompt_text", Prose),
    _required("messages", JSON),
    _required("rubric", JSON),
    _required("constraints", JSON),
    Column("reason", Prose),
    _required("step", Integer),
    Column("policy_version", Integer),
    _created_at(),
    _of_prompt(),
    Index("prompt_revisions_by_step", "run_id", "step"),
)

jobs = _run_table(
    "jobs",
    _key("job_key", Text),
    _required("purpose", Text),
    _required("prompt_id", Text),
    _required("step", Integer),
    Column("epoch", Integer),
    Column("round", Integer),
    Column("revision", Integer),
    Column("route", Text),
    _required("stage", Text),
    Column("attempts", Integer, nullable=False, default=0),
    Column("reason", Prose),
    Column("policy_version", Integer),
    Column("reward_mean", Double),
    Column("reward_std", Double),
    *(Column(name, Double) for name in ("base_reward_mean", "base_reward_std", "constraint_reward_mean")),
    *(Column(name, Double) for name in ("reward_gap", "artefact_fraction")),
    Column("constraints", Integer),
    Column("updated_at", DateTime(timezone=True), nullable=False, default=now, onupdate=now),
    _of_prompt(),
    UniqueConstraint("run_id", "prompt_id", "purpose", "epoch", name="jobs_once_an_epoch"),
    Index("jobs_by_stage", "run_id", "stage", "purpose", "step"),
    Index("jobs_by_step", "run_id", "step"),
    Index("jobs_by_revision", "run_id", "prompt_id", "revision", "purpose", "stage"),
)

token_payloads = _run_table("token_payloads", *_of_job(), _required("step", Integer), _required("payload", LargeBinary))

responses = _run_table(
    "responses",
    *_of_job(),
    _key("response", Integer),
    _required("text", Prose),
    _required("answer", Prose),
    _required("tokens", Integer),
    _required("truncated", Boolean),
    Column("reward", Double),
)

verdicts = _run_table(
    "verdicts",
    *_of_job(),
    _key("response", Integer),
    _key("position", Integer),
    _required("criterion", Prose),
    _required("weight", Double),
    Column("score", Double),
    Column("reason", Prose),
    Column("failure", Prose),
    Column("source", Text, nullable=False, server_default="judge"),
)

examinations = _run_table(
    "examinations",
    *_of_job(),
    _required("prompt_id", Text),
    _required("revision", Integer),
    _required("round", Integer),
    _required("step", Integer),
    _required("outcome", Text),
    Column("reasoning", Prose),
    Column("constraint_text", Prose),
    Column("reason", Prose),
    Column("response_a", Prose),
    Column("response_b", Prose),
    _created_at(),
    UniqueConstraint("run_id", "round", "prompt_id", name="examinations_once_a_round"),
    Index("examinations_by_prompt", "run_id", "prompt_id", "outcome"),
    Index("examinations_by_round", "run_id", "round", "outcome", "step"),
)

batches = _run_table("batches", _key("step", Integer), _required("job_keys", JSON), _required("planned", Integer))

steps = _run_table(
    "steps",
    _key("step", Integer),
    _required("epoch", Integer),
    _required("trained_groups", Integer),
    *(
        Column(name, Double)
        for name in ("reward_mean", "reward_variance", "flat_fraction", "truncated_fraction", "lag")
    ),
    *(Column(name, Double) for name in ("base_reward", "constraint_reward", "constraint_depth", "artefact_fraction")),
    *(_required(name, Integer) for name in ("tokens", "updates", "skipped_updates")),
    *(_required(name, Double) for name in ("learning_rate", "loss", "kl", "entropy", "clip_fraction", "grad_norm")),
    *(_required(name, Double) for name in ("sampler_mismatch", "seconds", "idle_seconds")),
    _created_at(),
)

versions = _run_table("versions", _key("version", Integer), _required("folder", Text), Column("snapshot", Text))

heartbeats = _run_table(
    "heartbeats",
    _key("process", Text),
    _required("roles", JSON),
    _required("metrics_url", Text),
    _required("engines", JSON),
    _required("seen_at", DateTime(timezone=True)),
)

checkpoints = _run_table("checkpoints", _key("step", Integer), _required("folder", Text), _created_at())


def _view(name: str, columns: str, **typed: Any) -> Any:
    return table(name, *map(column, ["run_id", *columns.split()]), *(column(*item) for item in typed.items()))


prompt_lineage = _view(
    "prompt_lineage",
    "prompt_id revision edit constraint_text reason prompt_text step policy_version visits reward_mean reward_std",
    rubric=JSON,
)
tutor_rounds = _view("tutor_rounds", "round step examined modified declined refused retired failed modification_rate")
tutor_examinations = _view(
    "tutor_examinations", "prompt_id revision round step outcome reasoning constraint_text reason response_a response_b"
)
heldout_rewards = _view("heldout_rewards", "version sampled_by prompts scored reward_mean")
