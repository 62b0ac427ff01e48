"""A worker process for the chaos test: the real command line, with a diary of what it buys and one poisoned prompt.

Workers are forked from a server that has imported this module, so that a restart takes milliseconds.
"""

import os
import sys
from pathlib import Path

import msgspec
import torch
from transformers import Qwen3ForCausalLM  # noqa: F401

from streamrl.cli import app, running  # noqa: F401
from streamrl.engines.local.engine import LocalEngine  # noqa: F401
from streamrl.store import training
from streamrl.workers import learner, scheduler, worker

POISON = "poison"
# Short waits let many more faults fit in a run. The defaults give the recovery times that users will see.
DEFAULT_TIMERS = bool(os.environ.get("CHAOS_DEFAULT_TIMERS"))


def main(role, config, folder):
    torch.set_num_threads(1)
    if not DEFAULT_TIMERS:
        worker.RETRY_SECONDS, learner.DISK_RETRY_SECONDS, scheduler.RESEND_SECONDS = 0.2, 0.3, 1
    log = os.open(folder / f"{role}-{os.getpid()}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    diary = os.open(folder / "diary", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    deliver, attempt, read_batch = worker.Worker._deliver, worker.Worker._attempt, training.batch

    def note(event, job):
        os.write(diary, f"{event} {role} {job.key} {os.getpid()}\n".encode())

    async def noting_deliver(self, delivery, handle):
        note("received", delivery.job)
        await deliver(self, delivery, handle)

    async def noting_attempt(self, job, handle):
        async def noting_handle(job):
            if job.prompt_id == POISON:
                raise ValueError("this job always fails")
            note("bought", job)
            await handle(job)
            note("stored", job)

        await attempt(self, job, noting_handle)

    def keeping_batch(tx, step):
        groups, draft = read_batch(tx, step), Path(folder, f"draft-{os.getpid()}")
        draft.write_bytes(msgspec.msgpack.encode(groups))
        if not (kept := Path(folder, f"batch-{step}")).exists():
            draft.rename(kept)
        return groups

    worker.Worker._deliver, worker.Worker._attempt, training.batch = noting_deliver, noting_attempt, keeping_batch
    sys.argv = ["streamrl", "worker", role, str(config)]
    app.main()
