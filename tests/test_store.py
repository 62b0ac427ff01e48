import asyncio

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from streamrl.errors import FatalError
from streamrl.messages import Group, Job, Purpose, Role, Rollout, Route, Stage
from streamrl.rewards.rubrics import EMPTY, Criterion, Grades, Verdict, reward
from streamrl.store import database, history, jobs, results, runs, schema, training
from streamrl.store.training import Checkpoint
from streamrl.tutoring import Examination, Outcome
from streamrl.workers.run import open_run
from tests.pipeline import column, query

TRAIN = Job(Purpose.TRAIN, "p0", step=1, epoch=1, revision=0)
RUBRIC = (Criterion("Is it good?", 100),)


@pytest.fixture
def run(configure, store_url):
    return open_run(configure(store__url=store_url))


def group_of(token, version=0):
    return Group([1, 2], [Rollout([token], [-1.0], version, False)] * 2)


async def sampled(run, job, group=None, answers=("a", "b")):
    await run.store.write(jobs.issue, await run.store.write(runs.take_lease, Role.SCHEDULER), [job])
    await run.store.write(results.save_rollouts, job, group or group_of(5), answers, answers)
    return job


def examine_job(prompt="p0", round_=1):
    return Job(Purpose.EXAMINE, prompt, step=round_, epoch=round_, round=round_, revision=0, route=Route.SAMPLED)


async def append(run, job, constraint):
    revision = await run.store.read(history.revision_of, job)
    examination = Examination(Outcome.MODIFIED, "Both are strong.", None, revision.append(constraint, RUBRIC), "ab")
    await run.store.write(results.save_examination, job, examination)


async def judged(run, job, verdicts):
    grades = Grades(RUBRIC, verdicts, [reward(RUBRIC, row) for row in verdicts], ["judge"])
    await run.store.write(results.save_grades, job, await run.store.read(history.revision_of, job), grades)


def test_the_migrations_build_the_schema(run):
    with run.store.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "streamrl_schema"})
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION


@pytest.mark.parametrize("table", ["prompt_revisions", "examinations"])
async def test_the_database_refuses_to_change_history(run, table):
    await append(run, await sampled(run, examine_job()), "Also, rhyme.")
    before = query(run, f"SELECT * FROM {table}")
    sqlite = run.store.engine.dialect.name == "sqlite"
    special = f"INSERT OR REPLACE INTO {table} SELECT * FROM {table}" if sqlite else f"TRUNCATE {table}"
    for statement in (f"UPDATE {table} SET step = 9", f"DELETE FROM {table}", special):
        with pytest.raises(DBAPIError, match="append-only"), run.store.transaction(write=True) as tx:
            tx.connection.execute(text(statement))
    assert query(run, f"SELECT * FROM {table}") == before


async def test_racing_tutors_extend_a_revision_once(run):
    job, late = await sampled(run, examine_job()), await sampled(run, examine_job(round_=2))
    await asyncio.gather(*(append(run, job, f"Also, say {number}.") for number in range(6)))
    [constraint] = column(run, "SELECT constraint_text FROM tutor_examinations")
    lineage = column(run, "SELECT prompt_text FROM prompt_lineage WHERE prompt_id = 'p0' ORDER BY revision")
    assert lineage == ["Prompt 0.", f"Prompt 0. {constraint}"]
    await append(run, late, "Also, fork.")
    assert column(run, "SELECT outcome FROM tutor_examinations ORDER BY round") == ["modified", "refused"]
    stale = await sampled(run, examine_job(round_=3))
    assert await run.store.read(jobs.stage_of, stale) is None


async def test_the_first_commit_wins_at_every_stage(run):
    await sampled(run, TRAIN, group_of(5), ("first", "first"))
    await sampled(run, TRAIN, group_of(6), ("second", "second"))
    for score in (10, 99):
        await judged(run, TRAIN, [[Verdict(score)], [Verdict(score + 1)]])
    scored = await run.store.read(results.scored_group, TRAIN.key)
    assert (scored.group, scored.rewards) == (group_of(5), [10, 11])
    assert (await run.store.read(results.answers_and_cuts, TRAIN))[0] == ["first", "first"]


async def test_a_failed_judgment_is_null_with_its_reason(run):
    await sampled(run, TRAIN)
    await judged(run, TRAIN, [[Verdict(80)], [Verdict(None, failure="cut off")]])
    assert query(run, "SELECT score, failure FROM criterion_scores ORDER BY response") == [
        (80, None),
        (None, "cut off"),
    ]
    assert query(run, "SELECT stage, reward_mean FROM jobs") == [("dropped", None)]


async def test_failed_examinations_stay_out_of_the_modification_rate(run):
    await append(run, await sampled(run, examine_job("p0")), "Also, rhyme.")
    declined = await sampled(run, examine_job("p1"))
    await run.store.write(results.save_examination, declined, Examination(Outcome.DECLINED))
    await run.store.write(jobs.record_failure, await sampled(run, examine_job("p2")), Stage.TUTOR, "broken", 1)
    assert query(run, "SELECT examined, modified, declined, failed, modification_rate FROM tutor_rounds") == [
        (3, 1, 1, 1, 0.5)
    ]


async def test_a_replaced_lease_holder_can_write_nothing(run):
    old = await run.store.write(runs.take_lease, Role.LEARNER)
    await run.store.write(runs.take_lease, Role.LEARNER)
    for write, *arguments in [
        (training.log_batch, 1, [], 2),
        (training.commit_step, None, "folder"),
        (training.commit_checkpoint, Checkpoint(1, "folder"), 1),
        (jobs.issue, [TRAIN]),
        (runs.finish,),
    ]:
        with pytest.raises(FatalError, match="taken over"):
            await run.store.write(write, old, *arguments)


async def test_the_learner_checks_the_lag_itself(run):
    late = await sampled(run, Job(Purpose.TRAIN, "p0", step=5, epoch=1, revision=0), group_of(5, version=1))
    await judged(run, late, [[Verdict(1)], [Verdict(2)]])
    await run.store.write(training.log_batch, await run.store.write(runs.take_lease, Role.LEARNER), 5, [late.key], 2)
    assert await run.store.read(training.batch, 5) == []
    assert column(run, "SELECT reason FROM jobs") == ["its rollouts were more than 2 versions old"]


async def test_awkward_text_is_stored(run):
    await sampled(run, TRAIN, answers=("a\0b\u2028\x85😀", "'); DROP TABLE jobs; --"))
    assert (await run.store.read(results.answers_and_cuts, TRAIN))[0] == [
        "a\ufffdb\u2028\x85😀",
        "'); DROP TABLE jobs; --",
    ]


def test_a_store_from_a_newer_release_is_refused(run):
    with run.store.transaction(write=True) as tx:
        tx.connection.execute(text("UPDATE streamrl_schema SET version_num = '9999'"))
    with pytest.raises(FatalError, match="newer"):
        open_run(run.config)


async def test_empty_answers_do_not_hide_a_failed_judge(run):
    await sampled(run, TRAIN, Group([1], group_of(5).rollouts * 2), ("", "", "a", "b"))
    verdicts = [[EMPTY]] * 2 + [[Verdict(None, failure="down")]] * 2
    await judged(run, TRAIN, verdicts)
    assert column(run, "SELECT stage FROM jobs") == ["dropped"]


async def test_a_frozen_workers_lock_does_not_hold_up_its_successor(configure, postgres, monkeypatch):
    monkeypatch.setattr(database, "FROZEN_SECONDS", 1)
    store = open_run(configure(store__url=postgres.new_database())).store
    old = await store.write(runs.take_lease, Role.LEARNER)
    with pytest.raises(DBAPIError), store.transaction(write=True) as tx:
        runs.check_lease(tx, old)
        assert (await asyncio.wait_for(store.write(runs.take_lease, Role.LEARNER), 10)).number == old.number + 1
