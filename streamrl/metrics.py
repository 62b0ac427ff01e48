"""Prometheus metrics. Each worker counts its own work; only the scheduler reports on the run as a whole."""

from collections.abc import Iterator
from contextvars import ContextVar

from prometheus_client import REGISTRY, Counter, Gauge, Histogram, Metric
from prometheus_client.registry import Collector

# Several roles share a process, and sometimes an engine, under `streamrl train`.
current_role: ContextVar[str] = ContextVar("role", default="none")

JOBS = Counter("streamrl_jobs", "Jobs handled, by result: done, repeated or failed", ["role", "result"])
JOB_SECONDS = Histogram(
    "streamrl_job_seconds",
    "Time to do one job, or one step",
    ["role"],
    buckets=(0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000),
)
TOKENS = Counter("streamrl_tokens", "Tokens by kind: prompt, generated or trained", ["role", "kind"])
JUDGE_FAILURES = Counter("streamrl_judge_failures", "Judgments that failed after every attempt", ["role"])
JUDGMENTS = Counter("streamrl_judgments", "Scores asked for, one for each response and criterion", ["role"])
IDLE_SECONDS = Counter("streamrl_idle_seconds", "Time spent waiting for a batch", ["role"])
SERVER_ABSENCES = Counter("streamrl_server_absences", "Times that a server left the rotation", ["role", "server"])
SERVER_VERSION = Gauge("streamrl_server_version", "The version that this worker last proved on a server", ["server"])
PROBES = Counter("streamrl_weight_probes", "Probes by result: passed, indistinct or failed", ["result"])
UPDATE_SECONDS = Histogram(
    "streamrl_weight_update_seconds", "How long a server paused to load weights", buckets=(0.3, 1, 3, 10, 30, 100)
)

STEP = Gauge("streamrl_step", "Steps trained, which is also the latest version", ["run"])
PLANNED_STEPS = Gauge("streamrl_planned_steps", "Steps in the plan", ["run"])
WAITING_JOBS = Gauge("streamrl_waiting_jobs", "Jobs queued or in progress", ["run", "stage"])
OLDEST_JOB = Gauge("streamrl_oldest_job_seconds", "How long the oldest job has been at a stage", ["run", "stage"])
QUIET_SECONDS = Gauge("streamrl_seconds_since_progress", "Time since a job last moved, or a step ended", ["run"])
DISK_FREE = Gauge("streamrl_disk_free_fraction", "Free share of the disk that holds the run's folder", ["run"])
EXAMINED = Gauge("streamrl_tutor_examined", "Examinations so far in the latest round", ["run"])
MODIFICATION_RATE = Gauge(
    "streamrl_tutor_modification_rate", "Modified over completed examinations, in the latest round", ["run"]
)
LAST_STEP = {
    column: Gauge(f"streamrl_{column}", f"{meaning}, in the last step", ["run"])
    for column, meaning in {
        "reward_mean": "Mean reward, from 0 to 100",
        "reward_variance": "Mean within-group variance of the reward",
        "base_reward": "Mean reward on the seed's criteria",
        "constraint_reward": "Mean reward on appended criteria",
        "constraint_depth": "Mean number of constraints on a prompt",
        "learner_idle_fraction": "Share of the time that the learner waited for its batch",
        "flat_fraction": "Share of groups whose rewards were all equal",
        "truncated_fraction": "Share of rollouts that hit the token limit, and so fail the cut-off guard",
        "artefact_fraction": "Share of rollouts that praise themselves or are no answer",
        "lag": "Mean age of the groups, in versions",
        "kl": "KL to the starting model, a token",
        "entropy": "Entropy, a token",
        "clip_fraction": "Share of tokens whose ratio was clipped",
        "sampler_mismatch": "Mean absolute log-prob gap between learner and sampler",
        "grad_norm": "Mean gradient norm before clipping",
        "skipped_updates": "Updates skipped for a gradient that was not finite",
    }.items()
}


class RunCollector(Collector):
    """The process's metrics, each labelled with its run, since several runs may report to one Prometheus."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id

    def collect(self) -> Iterator[Metric]:
        for metric in REGISTRY.collect():
            labelled = (each._replace(labels={"run": self._run_id} | each.labels) for each in metric.samples)
            metric.samples = [each for each in labelled if each.labels["run"] == self._run_id]
            yield metric


def count_tokens(**kinds: int) -> None:
    for kind, count in kinds.items():
        TOKENS.labels(current_role.get(), kind).inc(count)
