"""`streamrl doctor`: what can be checked before a run spends a GPU-day. It leaves no run behind."""

import asyncio
import math
import shutil
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace
from safetensors import safe_open

from streamrl.bus.jetstream import JetStreamBus
from streamrl.cli import serving, supervisor
from streamrl.cli.findings import say_finding
from streamrl.cli.terminal import print_json
from streamrl.config import MODEL_ROLES, Config
from streamrl.config_files import load_config
from streamrl.data.configured import heldout_prompts, training_prompts
from streamrl.diagnostics.figures import Finding, worst
from streamrl.engines.pool import Engines
from streamrl.engines.remote.server import ServerDownError
from streamrl.errors import BadReplyError, ContextOverflowError, FatalError
from streamrl.hub import WEIGHT_FILES, model_folder
from streamrl.projection import disk_bytes
from streamrl.prompts import Revision, Turn
from streamrl.rewards.grading import Grader
from streamrl.rewards.rubrics import Criterion
from streamrl.run_folder import RunFolder
from streamrl.store.database import open_database, public_url
from streamrl.templating import load_templates
from streamrl.tutoring import Case, Outcome
from streamrl.tutoring.tutor import Tutor

CHECK_SECONDS = 900
EXAMPLE = Revision("doctor", 0, (Turn("user", "Name a fruit."),), (Criterion("Does the response name a fruit?", 100),))


class Doctor:
    def __init__(self, config: Config, quiet: bool) -> None:
        self.findings: list[Finding] = []
        self._config, self._quiet = config, quiet
        self._folder = RunFolder(config.run.dir)
        self._templates = load_templates(config.run.templates)
        self._engines = Engines()

    async def examine(self) -> None:
        self._folder.create()
        await self._run({"data": self._data, "broker": self._broker, "store": self._store, "disk": self._disk})
        try:
            await serving.check_servers(self._config)
            await serving.with_servers(self._config, self._examine_engines())
        except FatalError as error:
            self._note(Finding("servers", "fail", str(error)))

    async def _examine_engines(self) -> None:
        from streamrl.cli.policy_checks import PolicyChecks

        async with aclosing(self._engines):
            await self._run(
                {f"{role} context": partial(serving.check_context, self._config, role) for role in MODEL_ROLES}
            )
            with PolicyChecks(self._config, self._engines, self._folder) as policy:
                await self._run({"log-prob parity": policy.parity, "weight update": policy.there_and_back})
            await self._run({"judge": self._judge, "tutor": self._tutor})

    async def _run(self, checks: dict[str, Callable[[], Awaitable[str]]]) -> None:
        for name, check in checks.items():
            try:
                self._note(Finding(name, "ok", await asyncio.wait_for(check(), CHECK_SECONDS)))
            except TimeoutError:
                self._note(Finding(name, "fail", f"no result in {CHECK_SECONDS} s; look at the server's log"))
            except (FatalError, BadReplyError, ContextOverflowError, ServerDownError) as error:
                self._note(Finding(name, "fail", str(error)))

    def _note(self, finding: Finding) -> None:
        self.findings.append(finding)
        if not self._quiet:
            say_finding(finding)

    async def _data(self) -> str:
        heldout = await asyncio.to_thread(heldout_prompts, self._config)
        written = await asyncio.to_thread(
            lambda: [bool(each.rubric) for each in training_prompts(self._config, heldout)]
        )
        return f"{len(written)} prompts, {written.count(False)} without a rubric; {len(heldout)} held out"

    async def _broker(self) -> str:
        if not self._config.bus.url:
            return f"`up` will start {supervisor.find_nats_server()}"
        await (await JetStreamBus.connect(self._config.bus, "doctor")).aclose()
        return "JetStream answers"

    async def _store(self) -> str:
        engine = await asyncio.to_thread(open_database, self._config.store.url, self._folder.database)
        engine.dispose()
        return public_url(engine)

    async def _disk(self) -> str:
        parameters = 0
        for file in (await asyncio.to_thread(model_folder, self._config.policy.model, weights=True)).glob(
            WEIGHT_FILES[0]
        ):
            with safe_open(file, "numpy") as tensors:
                parameters += sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118
        needed = disk_bytes(self._config, parameters)
        shelves = (self._folder.weights.path, self._folder.checkpoints.path)
        held = sum(file.stat().st_size for shelf in shelves for file in shelf.glob("*/*"))
        free = shutil.disk_usage(self._folder.path).free + held
        detail = f"weights and checkpoints need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free"
        if needed > free:
            raise FatalError(f"{detail}; move run.dir, or lower train.keep_checkpoints")
        return detail

    async def _judge(self) -> str:
        grader = Grader(self._config.judge, self._templates, self._engines)
        [[verdict, *_]] = (await grader.grade(EXAMPLE.messages, EXAMPLE.rubric, ["An apple."], seed=0)).verdicts
        if verdict.score is None:
            raise FatalError(f"{verdict.failure}; raise judge.max_tokens, or change the template or the model")
        return f"a right answer scored {verdict.score:.0f}"

    async def _tutor(self) -> str:
        config = replace(self._config, tutor=replace(self._config.tutor, trigger="pairwise"))
        examination = await Tutor(config, self._templates, self._engines).examine(
            Case(EXAMPLE, ["An apple.", "A pear."])
        )
        if examination.outcome is Outcome.FAILED:
            raise FatalError(f"{examination.reason}; raise tutor.max_tokens, or change the template or the model")
        constraint = examination.proposal and examination.proposal.constraint
        return f"two right answers: {examination.outcome}" + (f" ({constraint})" if constraint else "")


async def doctor(source: str, overrides: Sequence[str], as_json: bool) -> None:
    visit = Doctor(load_config(source, overrides), quiet=as_json)
    await visit.examine()
    if as_json:
        print_json({"status": worst(visit.findings), "findings": visit.findings})
    if failed := [finding.check for finding in visit.findings if finding.status == "fail"]:
        raise FatalError(f"these checks failed: {', '.join(failed)}")
