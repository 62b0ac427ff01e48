"""Sending each step to Weights & Biases. Its failures never stop a run."""

import asyncio
from typing import Any, NoReturn

import structlog

from streamrl.config_files import shareable
from streamrl.errors import FatalError, first_line
from streamrl.store import reports
from streamrl.workers.run import Run

EVERY_SECONDS = 5

log = structlog.get_logger()


class WandbLog:
    def __init__(self, run: Run) -> None:
        try:
            import wandb
        except ImportError:
            raise FatalError("metrics.wandb_project is set, and wandb is not installed; pip install wandb") from None
        self._wandb, self._run = wandb, run
        self._remote: Any = None
        self._logged = 0
        self._turn = asyncio.Lock()

    async def keep_up(self) -> NoReturn:
        while True:
            await asyncio.shield(self.catch_up())
            await asyncio.sleep(EVERY_SECONDS)

    async def catch_up(self, *, last: bool = False) -> None:
        async with self._turn:
            try:
                await asyncio.to_thread(self._send, last)
            except Exception as error:
                log.warning("could not log to Weights & Biases", error=first_line(error))

    def _send(self, last: bool) -> None:
        run = self._run
        if not self._remote:
            options: dict[str, Any] = {
                "id": run.store.run_id,
                "name": run.store.run_id,
                "dir": run.folder.path,
                "resume": "allow",
            }
            # Its metadata would hold the command line, and with it any password in an override.
            options["settings"] = {"x_disable_meta": True, "console": "off"}
            self._remote = self._wandb.init(
                project=run.config.metrics.wandb_project, config=shareable(run.config), **options
            )
            self._logged = self._remote.summary.get("step", 0)
        with run.store.transaction() as tx:
            rate, rows = (
                (reports.progress(tx).last_round or {}).get("modification_rate"),
                reports.steps_after(tx, self._logged),
            )
        for row in rows:
            figures = {
                name: value
                for name, value in (row | {"modification_rate": rate}).items()
                if isinstance(value, int | float)
            }
            self._remote.log(figures, step=row["step"], commit=True)
            self._logged = row["step"]
        if last:
            self._remote.finish()
