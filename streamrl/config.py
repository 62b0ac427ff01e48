"""Every setting, with its type, limits, default and meaning. docs/configuration.md is generated from here."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

MODEL_ROLES = ("policy", "judge", "tutor", "writer")

Positive = Annotated[int, Meta(ge=1, le=10**9)]
Natural = Annotated[int, Meta(ge=0, le=10**9)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
PositiveAmount = Annotated[float, Meta(gt=0, le=1e9)]
Share = Annotated[float, Meta(gt=0, le=1)]
Temperature = Annotated[float, Meta(ge=0.01, le=2)]
Device = Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)(,(cpu|cuda:\d+))*$")]
Devices = Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+(\+\d+)*)?)(,(cpu|cuda:\d+(\+\d+)*))*$")]
Port = Annotated[int, Meta(ge=1, le=65535)]
Url = Annotated[str, Meta(pattern=r"^https?://[^@?\s]+$")]


def doc(description: str, *, path: bool = False, fixed: bool = False) -> Meta:
    """`path`: relative to the config file. `fixed`: shapes the result, so a run cannot resume with another value."""
    return Meta(description=description, extra={"path": path, "fixed": fixed})


def or_function(*names: str) -> Meta:
    """One of `names`, or a user's function."""
    return Meta(pattern=rf"^({'|'.join(names)}|.+:[\w.]+)$", examples=list(names))


class Section(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class RunConfig(Section, frozen=True):
    dir: Annotated[str, doc("The run's folder, shared by all workers. Default: `runs/<config name>`.", path=True)] = ""
    seed: Annotated[Natural, doc("Seeds the plan and all sampling.", fixed=True)] = 0
    templates: Annotated[str, doc("A folder of templates that replace the built-in ones.", path=True)] = ""
    accept_changes: Annotated[
        bool, doc("Resume although a judge or tutor setting, or a template, has changed. The change is recorded.")
    ] = False
    job_seconds: Annotated[PositiveAmount, doc("The deadline for a job, from when those ahead of it are done.")] = 3600
    job_attempts: Annotated[Positive, doc("Failed attempts before a job is dropped. A crash is not one.")] = 3
    drain_seconds: Annotated[Amount, doc("How long `worker` may take, on SIGTERM, to finish what it holds.")] = 60
    stall_seconds: Annotated[PositiveAmount, doc("The run stops after this long without progress.")] = 7200


class DataConfig(Section, frozen=True):
    path: Annotated[str, doc("The training prompts: a file, a folder or a data set on the hub.", path=True)] = ""
    heldout: Annotated[str, doc("Prompts scored before and after training. Empty for none.", path=True)] = ""
    heldout_every: Annotated[Positive | None, doc("Also score them every so many steps, as training goes on.")] = None
    limit: Annotated[Positive | None, doc("Train on a seeded sample of this many prompts.", fixed=True)] = None
    skip_bad_rows: Annotated[
        bool, doc("Leave out, and report, rows that cannot be read. By default the first stops the run.", fixed=True)
    ] = False
    keep_overlap: Annotated[
        bool, doc("Train on prompts that are also held out. By default they are left out.", fixed=True)
    ] = False
    max_prompt_tokens: Annotated[
        Positive, doc("Longer prompts are skipped, and no constraint may take a prompt past it.", fixed=True)
    ] = 8192


class ModelConfig(Section, frozen=True):
    model: Annotated[str, doc("A Hugging Face model name, or a folder.", fixed=True)] = ""
    thinking: Annotated[bool, doc("Let a model that can think do so.", fixed=True)] = True
    engine: Annotated[Literal["local", "vllm", "sglang", "openai"], doc("What runs the model.")] = "local"
    urls: Annotated[tuple[Url, ...], doc("Running servers, one for each replica. Without any, they are started.")] = ()
    device: Annotated[
        Devices, doc("`auto`, `cpu` or `cuda:N`. For servers, `cuda:2,cuda:3` is two, and `cuda:2+3` one on two GPUs.")
    ] = "auto"
    port: Annotated[Port, doc("The port of the first server that is started; replicas count upwards.")] = 8100
    server_args: Annotated[tuple[str, ...], doc("More arguments for a server that is started.")] = ()
    api_key_env: Annotated[
        str, doc("The variable with the key. Default: `STREAMRL_API_KEY` for `openai`, else `STREAMRL_SERVER_KEY`.")
    ] = ""
    concurrency: Annotated[Positive, doc("Requests that one worker has open on one server.")] = 256
    request_seconds: Annotated[PositiveAmount, doc("The deadline for one request to a server.")] = 900
    cache_tokens: Annotated[Positive, doc("The local engine's key-value cache, in tokens.")] = 65536
    jobs: Annotated[Positive, doc("Jobs that one worker holds at a time.")] = 16

    @property
    def devices(self) -> list[str]:
        return self.device.split(",")

    @property
    def starts_servers(self) -> bool:
        return self.engine in ("vllm", "sglang") and not self.urls

    @property
    def server_urls(self) -> list[str]:
        named = [
            url.rstrip("/") if self.engine == "openai" else url.rstrip("/").removesuffix("/v1") for url in self.urls
        ]
        replicas = range(len(self.devices) if self.starts_servers else 0)
        return named or [f"http://127.0.0.1:{self.port + replica}" for replica in replicas]

    @property
    def key_variable(self) -> str:
        # A hosted API's key is worth money, and is never sent to a server by default.
        return self.api_key_env or ("STREAMRL_API_KEY" if self.engine == "openai" else "STREAMRL_SERVER_KEY")


class AdvisorConfig(ModelConfig, frozen=True):
    port: Annotated[Port, doc("The port of the first server that is started; replicas count upwards.")] = 8200
    api_fields: Annotated[dict[str, Any], doc("More fields for each request of the `openai` engine.")] = {}
    max_tokens: Annotated[Positive, doc("The longest reply, thinking included.")] = 4096
    temperature: Annotated[Temperature, doc("Sampling temperature.", fixed=True)] = 0.6
    top_p: Annotated[Share, doc("Nucleus sampling; 1 is off.", fixed=True)] = 0.95
    top_k: Annotated[Natural, doc("Top-k sampling; 0 is off.", fixed=True)] = 20
    reason_chars: Annotated[Positive, doc("The longest explanation before a verdict, apart from thinking.")] = 1000
    attempts: Annotated[Positive, doc("Tries for a usable reply before the call counts as failed.")] = 3


class JudgeConfig(AdvisorConfig, frozen=True):
    kind: Annotated[
        Literal["reasoning", "logit", "verifier"],
        doc(
            "`reasoning` writes a reason and a score; `logit` reads Yes or No from one token; "
            "`verifier` says yes or no to all criteria in one call.",
            fixed=True,
        ),
    ] = "reasoning"
    reward: Annotated[
        str,
        or_function("weighted", "fractional", "all_or_nothing", "hybrid"),
        doc("How a response's scores make its reward.", fixed=True),
    ] = "weighted"
    guards: Annotated[
        bool, doc("Take reward away for echoes, refusals, self-praise and cut-off answers.", fixed=True)
    ] = True
    paper_reward: Annotated[
        bool,
        doc(
            "As in the paper, the tutor writes criteria with raw weights, and nothing written gets a check.", fixed=True
        ),
    ] = False


class TutorConfig(AdvisorConfig, frozen=True):
    model: Annotated[str, doc("A Hugging Face model name, or a folder. Default: the judge's.", fixed=True)] = ""
    port: Annotated[Port, doc("The port of the first server that is started; replicas count upwards.")] = 8300
    max_tokens: Annotated[Positive, doc("The longest reply, thinking included.")] = 8192
    trigger: Annotated[
        str,
        or_function("pairwise", "none", "always", "random", "mismatched", "variance", "gap"),
        doc("Which prompts to change.", fixed=True),
    ] = "pairwise"
    edit: Annotated[
        str,
        or_function("append", "append_checked", "reset", "rewrite", "rubric", "evolve"),
        doc("How to change them.", fixed=True),
    ] = "append"
    domain: Annotated[
        Literal["general", "reasoning", "code", "sourcing"], doc("What constraints are about.", fixed=True)
    ] = "general"
    evidence: Annotated[
        Literal["fresh", "trained"],
        doc("Examine `fresh` rollouts, or those last `trained` on, which cost nothing.", fixed=True),
    ] = "fresh"
    rollouts: Annotated[
        Annotated[int, Meta(ge=2, le=1024)] | None,
        doc("Fresh rollouts for a trigger that reads rewards. Default: `sampling.group_size`.", fixed=True),
    ] = None
    share: Annotated[Share, doc("The share of prompts that `random` and `gap` select.", fixed=True)] = 0.28
    std_threshold: Annotated[Amount, doc("`variance` selects below this std, in reward points.", fixed=True)] = 3.0
    evolutions: Annotated[int, Meta(ge=1, le=20), doc("Operators that one `evolve` edit chains.", fixed=True)] = 1
    retire_after: Annotated[
        int, Meta(ge=0, le=100), doc("Retire a constraint unmet on this many visits running; 0 is never.", fixed=True)
    ] = 2
    every: Annotated[Positive | None, doc("Steps in a round. Default: an epoch's.", fixed=True)] = None
    start: Annotated[Positive, doc("The first step of the first round.", fixed=True)] = 1
    rounds: Annotated[Positive | None, doc("Stop after this many rounds.", fixed=True)] = None
    lead: Annotated[Natural, doc("How many steps before its rollouts a prompt's pair may be sampled.")] = 2


class WriterConfig(AdvisorConfig, frozen=True):
    model: Annotated[
        str, doc("The model that writes missing rubrics. It and its settings default to the tutor's.", fixed=True)
    ] = ""
    port: Annotated[Port, doc("The port of the first server that is started; replicas count upwards.")] = 8400
    max_tokens: Annotated[Positive, doc("The longest reply, thinking included.")] = 8192
    max_criteria: Annotated[int, Meta(ge=1, le=50), doc("The most criteria in a written rubric.")] = 20


class SamplingConfig(Section, frozen=True):
    group_size: Annotated[int, Meta(ge=2, le=1024), doc("Rollouts for each training prompt.", fixed=True)] = 8
    heldout_size: Annotated[int, Meta(ge=1, le=1024), doc("Rollouts for each held-out prompt.", fixed=True)] = 4
    max_tokens: Annotated[Positive, doc("The longest rollout, thinking included.", fixed=True)] = 4096
    temperature: Annotated[Temperature, doc("For sampling, and for the loss's log-probs.", fixed=True)] = 0.6
    top_p: Annotated[Share, doc("Nucleus sampling; 1 is off.", fixed=True)] = 0.95
    top_k: Annotated[Natural, doc("Top-k sampling; 0 is off.", fixed=True)] = 20


class TrainConfig(Section, frozen=True):
    epochs: Annotated[Natural, doc("Passes over the prompts; 0 for no end. Raise it to continue a finished run.")] = 3
    max_steps: Annotated[Positive | None, doc("Stop after this many steps.")] = None
    batch_prompts: Annotated[Positive, doc("Prompts in a step.", fixed=True)] = 32
    minibatch_prompts: Annotated[Positive, doc("Prompts in an optimizer update.", fixed=True)] = 8
    max_lag: Annotated[Natural, doc("How many versions old a rollout may be; 0 is synchronous.", fixed=True)] = 2
    learning_rate: Annotated[PositiveAmount, doc("AdamW's, constant after the warm-up.", fixed=True)] = 5e-6
    warmup_steps: Annotated[Natural, doc("Steps, not updates, of linear warm-up.", fixed=True)] = 25
    weight_decay: Annotated[Amount, doc("AdamW's.", fixed=True)] = 0.01
    max_grad_norm: Annotated[PositiveAmount, doc("Gradients are scaled down to this norm.", fixed=True)] = 1.0
    clip: Annotated[Share, doc("How far a token's ratio may move from 1, either way.", fixed=True)] = 0.2
    kl: Annotated[Amount, doc("The weight of the KL term to the starting model.", fixed=True)] = 0.001
    sampler_weight_cap: Annotated[
        float, Meta(ge=1, le=1e9), doc("The largest correction for a stale or inexact sampler.", fixed=True)
    ] = 2.0
    std_floor: Annotated[Amount, doc("The least std that divides an advantage, in reward points.", fixed=True)] = 3.0
    truncated: Annotated[
        Literal["train", "mask"], doc("Whether rollouts that hit `sampling.max_tokens` enter the loss.", fixed=True)
    ] = "train"
    lora_rank: Annotated[Natural, doc("Train LoRA adapters of this rank; 0 trains all weights.", fixed=True)] = 0
    lora_alpha: Annotated[Positive, doc("Adapters are scaled by this over their rank.", fixed=True)] = 32
    device: Annotated[Device, doc("`auto`, `cpu` or `cuda:N`. With `cuda:0,cuda:1`, `up` starts a rank on each.")] = (
        "auto"
    )
    microbatch_tokens: Annotated[
        Positive | None, doc("Tokens in a pass; changes only memory. Default: up to 8192 on a GPU, 1024 on a CPU.")
    ] = None
    checkpoint_every: Annotated[Positive, doc("Steps between checkpoints. A crash replays at most this many.")] = 10
    keep_checkpoints: Annotated[Positive, doc("How many checkpoints stay on disk.")] = 2
    snapshot_every: Annotated[Positive | None, doc("Keep the model every so many steps, as after each epoch.")] = None
    keep_snapshots: Annotated[Natural, doc("How many of each of those two kinds stay on disk.")] = 10

    @property
    def ranks(self) -> int:
        return len(self.device.split(","))


class WorkersConfig(Section, frozen=True):
    rollout: Annotated[int, Meta(ge=1, le=256), doc("Rollout processes that `streamrl up` starts.")] = 1
    judge: Annotated[int, Meta(ge=1, le=256), doc("Judge processes that `streamrl up` starts.")] = 1
    tutor: Annotated[int, Meta(ge=1, le=256), doc("Tutor processes that `streamrl up` starts.")] = 1


class ServersConfig(Section, frozen=True):
    vllm: Annotated[str, doc("The virtual environment in which vLLM is installed.", path=True)] = ".venv-vllm"
    sglang: Annotated[str, doc("The virtual environment in which SGLang is installed.", path=True)] = ".venv-sglang"
    start_seconds: Annotated[PositiveAmount, doc("How long servers that are started may take to come up.")] = 1800


class BusConfig(Section, frozen=True):
    url: Annotated[str, doc("A NATS server with JetStream. Default: `$STREAMRL_BUS_URL`, or a private bus.")] = ""
    tls_ca: Annotated[str, doc("The certificate authority of a `tls://` server. Default: the system's.", path=True)] = (
        ""
    )
    tls_cert: Annotated[str, doc("A client certificate with its key, in one PEM file.", path=True)] = ""
    ack_seconds: Annotated[PositiveAmount, doc("How long after a worker dies its jobs go to another.")] = 15


class StoreConfig(Section, frozen=True):
    url: Annotated[str, doc("An SQLite or PostgreSQL URL. Default: `$STREAMRL_STORE_URL`, or `RUN/store.db`.")] = ""


class MetricsConfig(Section, frozen=True):
    host: Annotated[str, doc("The address on which each process serves `/metrics`.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), doc("Its port; `up` counts upwards from it. 0 takes any free port.")] = 0
    linger_seconds: Annotated[Amount, doc("How long a worker of a failed run stays up, to be scraped.")] = 0
    wandb_project: Annotated[str, doc("Also log each step to this Weights & Biases project.")] = ""


class Config(Section, frozen=True):
    run: RunConfig = field(default_factory=RunConfig)
    data: DataConfig = field(default_factory=DataConfig)
    policy: ModelConfig = field(default_factory=ModelConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)
    tutor: TutorConfig = field(default_factory=TutorConfig)
    writer: WriterConfig = field(default_factory=WriterConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    workers: WorkersConfig = field(default_factory=WorkersConfig)
    servers: ServersConfig = field(default_factory=ServersConfig)
    bus: BusConfig = field(default_factory=BusConfig)
    store: StoreConfig = field(default_factory=StoreConfig)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
