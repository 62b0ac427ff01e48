"""The bus on NATS JetStream. All runs share one work-queue stream, in which each job has a subject of its own."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn
from urllib.parse import unquote

import msgspec
import nats.errors
import structlog
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from nats.js.errors import APIError

from streamrl.config import BusConfig
from streamrl.errors import FatalError, TryAgainError, first_line
from streamrl.messages import Job, Role, Weights

DAY = 86400
FETCH_SECONDS = 2
CONNECT_SECONDS = 5
ALREADY_QUEUED = 10077
# One look may catch a job that is just arriving or leaving.
DOUBTS_LIMIT = 3
STREAM_NAME = "streamrl"

# A second message on a subject is refused, so the scheduler can resend any job at any time.
STREAM = api.StreamConfig(
    name=STREAM_NAME,
    subjects=["streamrl.jobs.>"],
    retention=api.RetentionPolicy.WORK_QUEUE,
    max_msgs_per_subject=1,
    discard=api.DiscardPolicy.NEW,
    discard_new_per_subject=True,
    max_age=DAY,
)

log = structlog.get_logger()


def _honour_cancellation() -> None:
    """nats-py drops a cancellation that arrives together with a reply, and the task would then never end."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


@contextmanager
def _losable(action: str) -> Iterator[None]:
    try:
        yield
    except (nats.errors.Error, TimeoutError) as error:
        log.warning(f"NATS: could not {action}; the store will make up for it", error=first_line(error))
    _honour_cancellation()


def _tls(config: BusConfig) -> ssl.SSLContext | None:
    if not (config.url.startswith("tls://") or config.tls_ca or config.tls_cert):
        return None
    try:
        context = ssl.create_default_context(cafile=config.tls_ca or None)
        if config.tls_cert:
            context.load_cert_chain(config.tls_cert)
    except OSError as error:
        raise FatalError(f"cannot use bus.tls_ca or bus.tls_cert: {first_line(error)}") from None
    return context


def _split(url: str) -> tuple[str, dict[str, Any]]:
    """The address, which may be shown, and the credentials. nats-py decodes no %40, and ends a password at a slash."""
    scheme, rest = url.split("://", 1) if "://" in url else ("nats", url)
    secret, _, place = rest.rpartition("@")
    user, colon, password = map(unquote, secret.partition(":"))
    return f"{scheme}://{place}", {"user": user, "password": password} if colon else {"token": user or None}


@dataclass(frozen=True)
class _Delivery:
    job: Job
    message: Msg
    ack_seconds: float

    async def hold(self) -> NoReturn:
        while True:
            await asyncio.sleep(self.ack_seconds / 4)
            with _losable("extend a job"):
                await self.message.in_progress()

    async def ack(self) -> None:
        with _losable("acknowledge a job"):
            await self.message.ack_sync(timeout=FETCH_SECONDS)

    async def release(self, delay: float = 0) -> None:
        with _losable("hand a job back"):
            await self.message.nak(delay or None)


class JetStreamBus:
    def __init__(self, client: Client, run_id: str, ack_seconds: float) -> None:
        self._client = client
        self._streams = client.jetstream()
        self._run_id = run_id
        self._ack_seconds = ack_seconds
        self._consumers: dict[Role, JetStreamContext.PullSubscription] = {}
        self._weights_subject = f"streamrl.weights.{run_id}"

    @classmethod
    async def connect(cls, config: BusConfig, run_id: str) -> "JetStreamBus":
        problems: list[Exception] = []

        async def note(error: Exception) -> None:
            problems[:] = [error]

        client, tls = Client(), _tls(config)
        address, credentials = _split(config.url)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await client.connect(
                    address, tls=tls, error_cb=note, max_reconnect_attempts=1, reconnect_time_wait=1, **credentials
                )
        except (nats.errors.Error, OSError, ValueError) as error:
            problem = problems[0] if problems else error
            # The server closes right after its refusal, which may be lost with the connection.
            hung_up = isinstance(problem, ConnectionResetError | BrokenPipeError | nats.errors.UnexpectedEOF)
            cause = "it hung up, as it does when authorization fails" if hung_up else first_line(problem)
            raise TryAgainError(f"cannot reach NATS at {address} ({cause}); start it, or correct bus.url") from None
        # Once connected, keep trying: the run's stall deadline bounds the wait.
        client.options["max_reconnect_attempts"] = -1
        try:
            await client.jetstream().add_stream(STREAM)
        except (nats.errors.Error, TimeoutError) as error:
            await client.close()
            raise FatalError(
                f"NATS at {address} cannot hold the job stream ({first_line(error)}); it needs version 2.9 and -js"
            ) from None
        return cls(client, run_id, config.ack_seconds)

    async def put(self, role: Role, job: Job) -> None:
        if not self._client.is_connected:
            return
        with _losable("queue a job"):
            try:
                await self._streams.publish(self._subject(role, job.key), msgspec.msgpack.encode(job))
            except APIError as error:
                if error.err_code != ALREADY_QUEUED:
                    raise

    async def take(self, role: Role) -> _Delivery:
        while True:
            message = await self._fetch(role)
            try:
                return _Delivery(msgspec.msgpack.decode(message.data, type=Job), message, self._ack_seconds)
            except ValueError as error:
                log.warning("discarded a message that is not a job", subject=message.subject, error=str(error))
                with _losable("discard a message"):
                    await message.term()

    async def announce(self, weights: Weights) -> None:
        with _losable("announce weights"):
            await self._client.publish(self._weights_subject, msgspec.msgpack.encode(weights))

    async def announcements(self) -> AsyncIterator[Weights]:
        subscription = await self._client.subscribe(self._weights_subject)
        try:
            async for message in subscription.messages:
                with suppress(ValueError):
                    yield msgspec.msgpack.decode(message.data, type=Weights)
        finally:
            with suppress(nats.errors.Error):
                await subscription.unsubscribe()

    async def aclose(self) -> None:
        with suppress(nats.errors.Error, OSError):
            await self._client.close()

    def _subject(self, role: Role, key: str) -> str:
        return f"streamrl.jobs.{self._run_id}.{role}.{key}"

    async def _fetch(self, role: Role) -> Msg:
        # A server that has lost or damaged its storage answers a pull with silence, which so calls for a look.
        declared, doubts = role in self._consumers, 0
        while not self._client.is_closed:
            try:
                if not declared:
                    doubts = doubts + 1 if await self._withholds(role, await self._declare(role)) else 0
                if doubts == DOUBTS_LIMIT:
                    log.warning("NATS: jobs are queued and not delivered; starting the consumer afresh")
                    doubts = 0
                    await self._streams.delete_consumer(STREAM_NAME, self._consumer_name(role))
                    await self._declare(role)
                return (await self._consumers[role].fetch(1, timeout=FETCH_SECONDS))[0]
            except TimeoutError:
                declared = False
            except nats.errors.Error as error:
                log.warning("NATS: could not fetch a job; trying again", error=first_line(error))
                declared, doubts = False, 0
                await asyncio.sleep(1)
            finally:
                _honour_cancellation()
        raise ConnectionError(f"NATS closed the connection: {self._client.last_error}")

    async def _withholds(self, role: Role, consumer: api.ConsumerInfo) -> bool:
        """After a crash, a consumer and its stream may disagree. A job caught between them would refuse each resend."""
        stream = await self._streams.stream_info(STREAM_NAME, self._subject(role, "*"))
        return bool(consumer.num_pending) or len(stream.state.subjects or ()) > (consumer.num_ack_pending or 0)

    def _consumer_name(self, role: Role) -> str:
        return f"{self._run_id}-{role}"

    async def _declare(self, role: Role) -> api.ConsumerInfo:
        await self._streams.add_stream(STREAM)
        # Unlike pull_subscribe, this applies a changed ack wait to a consumer that exists.
        consumer = await self._streams.add_consumer(
            STREAM_NAME,
            durable_name=self._consumer_name(role),
            filter_subject=self._subject(role, "*"),
            ack_policy=api.AckPolicy.EXPLICIT,
            ack_wait=self._ack_seconds,
            max_ack_pending=-1,
            inactive_threshold=DAY,
        )
        if role not in self._consumers:
            self._consumers[role] = await self._streams.pull_subscribe_bind(consumer.name, stream=STREAM_NAME)
        return consumer
