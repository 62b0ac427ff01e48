"""A cluster of real processes, and the faults that can be done to it."""

import asyncio
import multiprocessing
import os
import resource
import signal
import time
from collections import Counter
from contextlib import aclosing, suppress

from streamrl.bus.jetstream import JetStreamBus
from streamrl.errors import FATAL_EXIT_CODE
from streamrl.messages import Job, Purpose, Role
from tests import chaos_worker

SCALABLE = (Role.ROLLOUT, Role.JUDGE, Role.TUTOR)
# Between the sizes of the tiny model's published weights and of its checkpoint.
FULL_DISK_BYTES = 200_000

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.chaos_worker"])


class Cluster:
    """Restarts workers as the systemd unit does."""

    def __init__(self, run, config_file, folder, nats, postgres, draw):
        self.run, self.config_file, self.folder = run, config_file, folder
        self.nats, self.postgres, self.draw = nats, postgres, draw
        self.workers, self.retired, self.exits, self.recent_jobs = {}, set(), Counter(), []

    def start(self, role):
        process = context.Process(target=chaos_worker.main, args=(role, self.config_file, self.folder))
        process.start()
        self.workers[process] = role
        return process

    def supervise(self, seconds=0.0):
        deadline = time.monotonic() + seconds
        while True:
            for process, role in list(self.workers.items()):
                if process.exitcode is not None:
                    del self.workers[process]
                    self.exits[process.exitcode] += 1
                    if process.exitcode not in (0, FATAL_EXIT_CODE) and process not in self.retired:
                        self.start(role)
            if time.monotonic() >= deadline:
                return
            time.sleep(0.05)

    def has_no_rivals(self):
        counts = Counter(self.workers.values())
        return counts[Role.LEARNER] == counts[Role.SCHEDULER] == 1

    def stop(self):
        for process in self.workers:
            process.kill()
            process.join()
        self.workers.clear()

    def faults(self):
        """Each is over by the time that it returns."""
        each_role = {f"{act.__name__} {role}": (act, role) for act in (self.kill, self.freeze) for role in Role}
        rivals = {f"second {role}": (self.second, role) for role in (Role.LEARNER, Role.SCHEDULER)}
        others = (self.restart_nats, self.wipe_nats, self.restart_postgres, self.repeat_messages, self.send_junk)
        others += (self.fill_the_disk, self.replace_a_frozen_learner, self.add_a_worker, self.remove_a_worker)
        return each_role | rivals | {act.__name__: (act,) for act in others}

    def one(self, role):
        self.supervise()
        return self.draw.choice(
            [each for each in self.workers if self.workers[each] is role and each not in self.retired]
        )

    def signal(self, process, number):
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)

    def kill(self, role):
        (process := self.one(role)).kill()
        process.join()

    def freeze(self, role):
        self.signal(process := self.one(role), signal.SIGSTOP)
        self.supervise(self.draw.uniform(0.2, 1.6))
        self.signal(process, signal.SIGCONT)

    def second(self, role):
        """Whichever of the two loses the lease must leave by itself."""
        self.start(role)
        self.supervise(0.5)

    def replace_a_frozen_learner(self):
        self.signal(frozen := self.one(Role.LEARNER), signal.SIGSTOP)
        self.start(Role.LEARNER)
        self.supervise(2)
        self.signal(frozen, signal.SIGCONT)

    def restart_nats(self):
        self.nats.restart()

    def wipe_nats(self):
        self.nats.restart(wipe=True)

    def restart_postgres(self):
        self.postgres.stop()
        self.supervise(self.draw.uniform(0, 0.5))
        self.postgres.start()

    def fill_the_disk(self):
        learner, unlimited = self.one(Role.LEARNER), resource.RLIM_INFINITY
        for limit in (FULL_DISK_BYTES, unlimited):
            with suppress(ProcessLookupError):
                resource.prlimit(learner.pid, resource.RLIMIT_FSIZE, (limit, unlimited))
            self.supervise(2 if limit == FULL_DISK_BYTES else 0)

    def add_a_worker(self):
        if len(self.workers) < 9:
            self.start(self.draw.choice(SCALABLE))

    def remove_a_worker(self):
        counts = Counter(role for process, role in self.workers.items() if process not in self.retired)
        if spare := [role for role in SCALABLE if counts[role] > 1]:
            self.retired.add(process := self.one(self.draw.choice(spare)))
            process.terminate()

    def repeat_messages(self):
        async def repeat(bus):
            for job in self.recent_jobs:
                for role in Role:
                    await bus.put(role, job)

        self._on_the_bus(repeat)

    def send_junk(self):
        async def send(bus):
            for role in Role:
                await bus._client.publish(f"streamrl.jobs.{self.run.store.run_id}.{role}.junk", self.draw.randbytes(20))
                await bus.put(role, Job(Purpose.TRAIN, "no such prompt", 1, 1))
            await bus._client.publish(f"streamrl.weights.{self.run.store.run_id}", b"\xc1")

        self._on_the_bus(send)

    def _on_the_bus(self, act):
        async def connected():
            async with aclosing(await JetStreamBus.connect(self.run.config.bus, self.run.store.run_id)) as bus:
                await act(bus)

        asyncio.run(connected())
