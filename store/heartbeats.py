"""Which processes are alive. Only people read this: no worker's decision depends on it."""

from datetime import timedelta

import msgspec

from streamrl.messages import Role
from streamrl.store.database import Transaction
from streamrl.store.schema import heartbeats, now

EVERY_SECONDS = 3
MISSING_AFTER = timedelta(seconds=15)


class Heartbeat(msgspec.Struct, frozen=True):
    process: str
    roles: list[Role]
    metrics_url: str
    engines: dict[str, int]


def record(tx: Transaction, beat: Heartbeat) -> None:
    row = msgspec.structs.asdict(beat) | {"seen_at": now()}
    if not tx.update(heartbeats, row, process=beat.process):
        tx.connection.execute(
            heartbeats.delete().where(*tx.matching(heartbeats), heartbeats.c.seen_at < now() - timedelta(days=1))
        )
        tx.insert(heartbeats, [row])


def alive(tx: Transaction) -> list[Heartbeat]:
    query = tx.select(heartbeats).where(heartbeats.c.seen_at > now() - MISSING_AFTER).order_by("process")
    return msgspec.convert(tx.rows(query), list[Heartbeat])
