"""Time every command, and the Python API, on a made-up run. Its model is tiny, so that the time is streamrl's own."""

import argparse
import subprocess
import sys
import tempfile
import timeit
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.made_up_run import RUBRIC, make_run
from tests import servers
from tests.commands import COMMAND
from tests.conftest import write_rows
from tests.evaluations import ifeval_rows

# The first of several runs may find nothing in the disk's cache, so the quick commands give their median.
QUICK = ("--help", "status .", "lineage .", "lineage . p3", "show . p3")
SLOW = (
    "report .",
    "compare .@0 .",
    "export data . adapted.jsonl",
    "export model . exported",
    "fork . forked",
    "data check adapted.jsonl",
    "plan run.toml --gpus 4",
    "rubrics run.toml with-rubrics.jsonl",
    "judge check run.toml --prompts 4 --skip second-judge",
    "tutor check run.toml --prompts 4",
    "doctor run.toml",
    "eval ifeval --run . --data ifeval.jsonl --repeats 1 --set sampling.max_tokens=8",
    "eval heldout --run .",
    "retire . p3 1",
    "data add . more.jsonl",
    "train run.toml --set run.dir=new --set train.max_steps=1",
    "train run.toml --set train.epochs=4 --set train.max_steps={further}",
)
API = "from streamrl.api import train; train('run.toml', {{'train.epochs': 4, 'train.max_steps': {further}}})"


def measure(name, command, folder, runs=1):
    run = partial(subprocess.run, command, stdout=subprocess.DEVNULL, cwd=folder, check=True)
    print(f"{median(timeit.repeat(run, number=1, repeat=runs)):6.2f} s: {name}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=40_000)
    parser.add_argument("--postgres", action="store_true", help="Keep the store in a private PostgreSQL server.")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "run")
        url = stack.enter_context(servers.running_postgres()).new_database() if options.postgres else ""
        run = make_run(folder, options.prompts, url)
        if url:
            # As autovacuum would have done, during a run of this length.
            with run.store.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
                connection.exec_driver_sql("VACUUM ANALYZE")
        write_rows(folder / "ifeval.jsonl", ifeval_rows(20))
        write_rows(folder / "more.jsonl", [{"prompt": f"More {number}.", "rubric": RUBRIC} for number in range(100)])
        print(f"{options.prompts:,} prompts and {run.plan.steps:,} steps, in {folder}", flush=True)
        for line in (*QUICK, *SLOW):
            words = line.format(further=run.plan.steps + 1).split()
            measure(" ".join(words), [*COMMAND, *words], folder, 5 if line in QUICK else 1)
        measure("api.train, for one more step", [sys.executable, "-c", API.format(further=run.plan.steps + 2)], folder)


if __name__ == "__main__":
    main()
