"""The run's gauges. They come from the store, so they are right with any number of workers, and after a restart."""

import asyncio
import shutil
from typing import NoReturn

from streamrl import metrics
from streamrl.store import jobs, reports
from streamrl.workers.run import Run
from streamrl.workers.stillness import Stillness

EVERY_SECONDS = 1.0


async def report(run: Run) -> NoReturn:
    name, stillness = run.store.run_id, Stillness()
    while True:
        progress, waits = await run.store.read(lambda tx: (reports.progress(tx), jobs.oldest_waits(tx)))
        disk = shutil.disk_usage(run.folder.path)
        metrics.DISK_FREE.labels(name).set(disk.free / disk.total)
        metrics.QUIET_SECONDS.labels(name).set(stillness.seconds(progress))
        metrics.STEP.labels(name).set(progress.step)
        for stage, count in progress.waiting.items():
            metrics.WAITING_JOBS.labels(name, stage).set(count)
            metrics.OLDEST_JOB.labels(name, stage).set(waits.get(stage, 0))

        measured = {"planned": progress.planned_steps} | (progress.last_round or {}) | (progress.last_step or {})
        if step := progress.last_step:
            measured["learner_idle_fraction"] = step["idle_seconds"] / step["seconds"]
        gauges = {"planned": metrics.PLANNED_STEPS, "examined": metrics.EXAMINED, **metrics.LAST_STEP}
        for column, gauge in (gauges | {"modification_rate": metrics.MODIFICATION_RATE}).items():
            if (value := measured.get(column)) is not None:
                gauge.labels(name).set(value)
        await asyncio.sleep(EVERY_SECONDS)
