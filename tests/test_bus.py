import asyncio
import secrets
import shutil
from contextlib import aclosing, suppress

import pytest

from streamrl.bus import jetstream
from streamrl.bus.jetstream import JetStreamBus
from streamrl.bus.memory import MemoryBus
from streamrl.config import BusConfig
from streamrl.errors import FatalError
from streamrl.messages import Job, Purpose, Role, Weights
from tests.pipeline import until
from tests.servers import Nats

JOBS = [Job(Purpose.TRAIN, f"odd id.*>{number}", number, 1) for number in range(6)]


async def connect(server, run_id=None, ack_seconds=30):
    return await JetStreamBus.connect(
        BusConfig(url=server.url, ack_seconds=ack_seconds), run_id or secrets.token_hex(4)
    )


@pytest.fixture(params=["memory", "jetstream"])
async def bus(request, nats):
    async with aclosing(MemoryBus() if request.param == "memory" else await connect(nats)) as opened:
        yield opened


async def take(bus, role=Role.JUDGE, seconds=10):
    return await asyncio.wait_for(bus.take(role), seconds)


async def assert_empty(bus, role=Role.JUDGE, seconds=0.2):
    with pytest.raises(TimeoutError):
        await take(bus, role, seconds)


async def test_jobs_reach_their_role_oldest_first(bus):
    for job in JOBS:
        await bus.put(Role.JUDGE, job)
    assert [(await take(bus)).job for _ in JOBS] == JOBS
    await assert_empty(bus, Role.TUTOR)


async def test_a_job_is_queued_once_until_it_is_acknowledged(bus):
    await bus.put(Role.JUDGE, JOBS[0])
    await bus.put(Role.JUDGE, JOBS[0])
    delivery = await take(bus)
    await bus.put(Role.JUDGE, JOBS[0])
    await bus.put(Role.JUDGE, JOBS[1])
    assert (await take(bus)).job == JOBS[1]
    await delivery.ack()
    await asyncio.sleep(0.05)
    await bus.put(Role.JUDGE, JOBS[0])
    assert (await take(bus)).job == JOBS[0]


async def test_a_released_job_comes_back(bus):
    await bus.put(Role.JUDGE, JOBS[0])
    await (await take(bus)).release(0.05)
    assert (await take(bus)).job == JOBS[0]


async def test_every_listener_hears_an_announcement(bus):
    listeners = [asyncio.ensure_future(anext(bus.announcements())) for _ in range(2)]
    await asyncio.sleep(0.1)
    await bus.announce(Weights(3, "folder"))
    assert await asyncio.wait_for(asyncio.gather(*listeners), 5) == [Weights(3, "folder")] * 2


async def test_runs_share_a_server_without_mixing(nats):
    async with aclosing(await connect(nats)) as first, aclosing(await connect(nats)) as second:
        await first.put(Role.JUDGE, JOBS[0])
        await assert_empty(second)
        assert (await take(first)).job == JOBS[0]


async def test_a_held_job_outlasts_the_ack_wait_and_a_dead_workers_does_not(nats):
    async with aclosing(await connect(nats, "held", ack_seconds=600)) as earlier:
        await assert_empty(earlier)
    async with aclosing(await connect(nats, "held", 0.5)) as one, aclosing(await connect(nats, "held", 0.5)) as other:
        await one.put(Role.JUDGE, JOBS[0])
        holding = asyncio.create_task((await take(one)).hold())
        await assert_empty(other, seconds=1.5)
        holding.cancel()
        assert (await take(other)).job == JOBS[0]


async def test_a_message_that_is_not_a_job_is_discarded(nats):
    async with aclosing(await connect(nats, "junk")) as bus:
        await bus._streams.publish("streamrl.jobs.junk.judge.x", b"\xc1 not msgpack")
        await bus.put(Role.JUDGE, JOBS[0])
        assert (await take(bus)).job == JOBS[0]


async def test_it_recovers_from_a_server_that_lost_its_storage(tmp_path):
    with Nats(tmp_path / "nats") as server:
        async with aclosing(await connect(server)) as bus:
            taking = asyncio.create_task(take(bus, seconds=30))
            await asyncio.sleep(0.2)
            await asyncio.to_thread(server.restart, wipe=True)
            while not taking.done():
                await bus.put(Role.JUDGE, JOBS[0])
                await asyncio.sleep(0.2)
            assert taking.result().job == JOBS[0]


async def test_a_job_that_a_crash_left_queued_and_acknowledged_is_delivered(tmp_path, monkeypatch):
    monkeypatch.setattr(jetstream, "FETCH_SECONDS", 0.2)
    server, messages = Nats(tmp_path / "nats"), tmp_path / "nats/jetstream/$G/streams/streamrl/msgs"
    with server:
        async with aclosing(await connect(server, "torn")) as bus:
            await bus.put(Role.JUDGE, JOBS[0])
            shutil.copytree(messages, tmp_path / "earlier")
            await (await take(bus)).ack()
        server.process.terminate()
        server.process.wait()
    shutil.rmtree(messages)
    (tmp_path / "earlier").rename(messages)
    with server:
        async with aclosing(await connect(server, "torn")) as bus:
            await bus.put(Role.JUDGE, JOBS[0])
            assert (await take(bus)).job == JOBS[0]
            # A job in hand is no reason to start afresh.
            await assert_empty(bus, seconds=1.2)


async def test_a_cancellation_that_the_client_drops_still_ends_the_task(nats):
    async def deaf_fetch(*_, **__):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
        raise TimeoutError

    async with aclosing(await connect(nats)) as bus:
        await assert_empty(bus)
        bus._consumers[Role.JUDGE].fetch = deaf_fetch
        taking = asyncio.create_task(bus.take(Role.JUDGE))
        await asyncio.sleep(0.05)
        taking.cancel()
        await asyncio.wait([taking], timeout=5)
        assert taking.cancelled()


@pytest.mark.parametrize("written", ["a/b+c@d#e", "a%2Fb+c%40d%23e"])
async def test_a_password_may_hold_any_character_and_is_never_shown(tmp_path, written):
    with Nats(tmp_path, "--user", "me", "--pass", "a/b+c@d#e") as server:
        await (await JetStreamBus.connect(BusConfig(url=f"me:{written}@127.0.0.1:{server.port}"), "run")).aclose()
        with pytest.raises(FatalError, match=rf"at nats://127\.0\.0\.1:{server.port} \(.*[Aa]uthorization"):
            await JetStreamBus.connect(BusConfig(url=f"nats://me:x{written}@127.0.0.1:{server.port}"), "run")


async def test_a_tls_url_never_falls_back_to_plain_text(nats):
    with pytest.raises(FatalError, match="secure connection"):
        await JetStreamBus.connect(BusConfig(url=nats.url.replace("nats:", "tls:")), "run")


async def test_it_outlasts_an_outage_of_more_reconnections_than_the_clients_limit(tmp_path):
    with Nats(tmp_path / "nats") as server:
        async with aclosing(await connect(server)) as bus:
            bus._client.options["reconnect_time_wait"] = 0.001
            server.__exit__()
            await until(lambda: bus._client._server_pool and bus._client._server_pool[0].reconnects > 60)
            await asyncio.to_thread(server.__enter__)
            await until(lambda: bus._client.is_connected)
            await bus.put(Role.JUDGE, JOBS[0])
            assert (await take(bus)).job == JOBS[0]


async def test_a_refusal_that_is_lost_with_the_connection_is_still_named(monkeypatch):
    async def reset(*_, **__):
        raise ConnectionResetError

    monkeypatch.setattr(jetstream.Client, "connect", reset)
    with pytest.raises(FatalError, match="authorization"):
        await jetstream.JetStreamBus.connect(BusConfig(url="nats://127.0.0.1:1"), "run")
