"""Work is counted in SQLite's own instructions, so nothing here depends on time."""

import pytest

from benchmarks.made_up_run import make_run
from streamrl.cli.reporting import open_store
from streamrl.run_folder import RunFolder
from streamrl.store import analyses, comparisons, exports, jobs, reports
from tests.pipeline import column, run_to_end

GROWTH = 4


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folders = {prompts: tmp_path_factory.mktemp("run") / "run" for prompts in (96, 96 * GROWTH)}
    for prompts, folder in folders.items():
        make_run(folder, prompts)
    return [open_store(RunFolder(folder)) for folder in folders.values()]


def instructions(store, query):
    counted = []
    with store.transaction() as tx:
        tx.connection.connection.set_progress_handler(lambda: counted.append(1), 10)
        query(tx)
    return len(counted) + 1


@pytest.mark.parametrize(
    ("query", "allowed"),
    [
        (lambda tx: reports.lineage(tx, "p3"), 1),
        (jobs.blocking_stage, 1),
        (reports.heldout, 1),
        (reports.ledger, GROWTH),
        (reports.progress, GROWTH),
        (lambda tx: reports.deepest_prompts(tx, 20), GROWTH),
        (analyses.by_verdict, GROWTH),
        (analyses.by_depth, GROWTH),
        (lambda tx: analyses.lineages(tx, 100), GROWTH),
        (lambda tx: comparisons.cost(tx, 1000), GROWTH),
        (lambda tx: list(exports.adapted_prompts(tx, "train", None)), GROWTH),
    ],
)
def test_a_report_grows_no_faster_than_what_it_shows(stores, query, allowed):
    small, large = (instructions(store, query) for store in stores)
    assert large <= 1.3 * allowed * small


async def test_postgresql_knows_of_a_new_run_among_others(configure, postgres, tmp_path):
    url = postgres.new_database()
    for name in ("first", "second"):
        run = await run_to_end(configure(store__url=url, run__dir=tmp_path / name, train__max_steps=1))
    known = "SELECT tablename FROM pg_stats WHERE attname = 'run_id' AND strpos(most_common_vals::text, 'second-') > 0"
    assert {"prompts", "prompt_revisions", "jobs", "responses", "verdicts"} <= set(column(run, known))
