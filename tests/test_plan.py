from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from streamrl.config import Config, RunConfig, TrainConfig, TutorConfig
from streamrl.messages import Purpose, Stage, job_key
from streamrl.plan import Plan


def plan_of(count, tutor=None, seed=0, added=0, **train):
    config = Config(run=RunConfig(seed=seed), train=TrainConfig(**train), tutor=tutor or TutorConfig())
    return Plan(config, {f"p{number}": 1 if number < count else 2 for number in range(count + added)})


def test_the_order_depends_on_seed_and_epoch_alone():
    plan = plan_of(33)
    assert [len(plan.prompts(step)) for step in range(1, plan.steps + 1)] == [32, 1] * 3
    assert plan.prompts(1) == plan_of(33, epochs=9).prompts(1)
    assert plan.prompts(3) != plan.prompts(1) != plan_of(33, seed=1).prompts(1)


def test_a_resumed_run_admits_no_more_than_the_lag_allows():
    plan = plan_of(4000, TutorConfig(trigger="none"), max_lag=1)
    assert len(list(plan.training_jobs(100, {}, {f"p{number}": 0 for number in range(4000)}))) == 64


@given(
    count=st.integers(1, 9),
    added=st.integers(0, 4),
    batch=st.integers(1, 5),
    lag=st.integers(0, 4),
    max_steps=st.none() | st.integers(1, 9),
    tutor=st.builds(TutorConfig, every=st.none() | st.integers(1, 7), start=st.integers(1, 3), lead=st.integers(0, 3)),
    draw=st.randoms(),
)
def test_any_order_of_completion_finishes_the_plan(count, added, batch, lag, max_steps, tutor, draw):
    plan = plan_of(count, tutor, added=added, batch_prompts=batch, max_lag=lag, max_steps=max_steps)
    version, stages, revisions, running, issued = 0, {}, {}, [], []
    while version < plan.steps:
        while due := list(plan.training_jobs(version, stages, revisions)):
            for job in due:
                assert job.key not in stages
                assert job.step - 1 - version <= lag + (0 if job.purpose is Purpose.TRAIN else tutor.lead)
                stages[job.key] = Stage.ROLLOUT
            running += due
            issued += due
        keys = [job_key(Purpose.TRAIN, version + 1, prompt) for prompt in plan.prompts(version + 1)]
        if all(stages.get(key) is Stage.DONE for key in keys):
            version += 1
            continue
        job = running.pop(draw.randrange(len(running)))
        stages[job.key] = Stage.DONE
        if job.purpose is not Purpose.TRAIN:
            assert revisions.get(job.prompt_id) == job.revision
            revisions[job.prompt_id] = revisions.get(job.prompt_id, -1) + 1

    trained = [job for job in issued if job.purpose is Purpose.TRAIN]
    examined = [job for job in issued if job.purpose is Purpose.EXAMINE]
    assert len(trained) == len({(job.epoch, job.prompt_id) for job in trained}) == plan.groups

    def round_of(job):
        return (job.step - tutor.start) // tutor.every + 1 if tutor.every else job.epoch - plan.epoch(tutor.start) + 1

    covered = {(round_of(job), job.prompt_id) for job in trained if job.step >= tutor.start}
    assert Counter((job.round, job.prompt_id) for job in examined) == Counter(covered)
    for job in trained:
        assert job.revision == sum(each.prompt_id == job.prompt_id and each.step <= job.step for each in examined)


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 6))
def test_added_prompts_leave_earlier_epochs_alone(count, added, batch):
    before, after = (plan_of(count, added=n, batch_prompts=batch, epochs=0) for n in (0, added))
    first_epoch = [step for step in range(1, 30) if before.epoch(step) == 1]
    assert [before.prompts(step) for step in first_epoch] == [after.prompts(step) for step in first_epoch]
    assert sum(len(after.prompts(step)) for step in range(1, 200) if after.epoch(step) == 3) == count + added
