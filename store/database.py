"""Connections and transactions. Queries are plain functions that take a Transaction."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec
import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

from streamrl.errors import FatalError, TryAgainError, first_line
from streamrl.store.schema import REVISION, metadata

P = ParamSpec("P")
T = TypeVar("T")

OUTAGE_SECONDS = 120
FROZEN_SECONDS = 20
MIGRATION_LOCK = 0x73_74_72_6C
# By default libpq waits two hours on a server that has vanished, and gives bytes for an SQL_ASCII database's text.
CONNECTION = {
    "connect_timeout": "5",
    "keepalives_idle": "20",
    "keepalives_interval": "5",
    "keepalives_count": "4",
    "tcp_user_timeout": "40000",
    "client_encoding": "utf8",
}


class Access(Enum):
    """A read sees one snapshot. A write sees what others commit, which makes a conditional UPDATE a race's judge."""

    GLANCE = "AUTOCOMMIT"
    READ = "REPEATABLE READ"
    WRITE = "READ COMMITTED"


@dataclass(frozen=True)
class Transaction:
    """One run's view of the database."""

    connection: sql.Connection
    run_id: str

    def select(self, table: Any, *columns: Any, **equal: Any) -> sql.Select[*tuple[Any, ...]]:
        chosen = [table.c[column] if isinstance(column, str) else column for column in columns] or [table]
        return sql.select(*chosen).select_from(table).where(*self.matching(table, **equal))

    def matching(self, table: Any, **equal: Any) -> list[sql.ColumnElement[bool]]:
        return [table.c[name] == value for name, value in {"run_id": self.run_id, **equal}.items()]

    def rows(self, query: sql.Executable) -> list[dict[str, Any]]:
        result = self.connection.execute(query)
        names = [str(name) for name in result.keys()]  # noqa: SIM118
        return [dict(zip(names, row, strict=True)) for row in result]

    def values(self, query: sql.Executable) -> list[Any]:
        return list(self.connection.execute(query).scalars())

    def value(self, query: sql.Executable) -> Any:
        return self.connection.execute(query).scalar()

    def pairs(self, query: sql.Executable) -> dict[Any, Any]:
        return {row[0]: row[1] for row in self.connection.execute(query)}

    def insert(self, table: sql.Table, rows: Sequence[dict[str, Any]]) -> None:
        if rows:
            self.connection.execute(table.insert(), [{"run_id": self.run_id, **row} for row in rows])

    def take_long(self) -> None:
        """For a transaction that works in Python between its statements, and is not frozen."""
        if self.connection.dialect.name == "postgresql":
            self.connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")

    def note_growth(self, count: int) -> None:
        """Refresh PostgreSQL's statistics each time that `count` doubles.

        Autovacuum waits for a table to grow by a tenth. Until then a new run among large ones is taken to have no
        rows, and a lookup by key reads all of them.
        """
        if count.bit_count() == 1 and self.connection.dialect.name == "postgresql":
            self.connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
            self.connection.exec_driver_sql(f"ANALYZE (SKIP_LOCKED) {', '.join(metadata.tables)}")

    def update(self, table: sql.Table, values: dict[str, Any], *conditions: Any, **equal: Any) -> int:
        statement = table.update().where(*self.matching(table, **equal), *conditions).values(values)
        return self.connection.execute(statement).rowcount


class Store:
    """`glance`, `read` and `write` each run a query function off the event loop."""

    def __init__(self, engine: sql.Engine, run_id: str) -> None:
        self.run_id = run_id
        self.engine = engine
        # Closing folds SQLite's log into its file, which can then be copied alone.
        weakref.finalize(self, engine.dispose)
        self._sqlite = engine.dialect.name == "sqlite"
        # SQLite has one writer at a time, and a lock hands over faster than its own polling.
        self._write_turn: AbstractContextManager[object] = threading.Lock() if self._sqlite else nullcontext()

    async def glance(self, query: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For one SELECT, which needs no transaction: that would take three round trips in place of one."""
        return await asyncio.to_thread(self.run, lambda tx: query(tx, *args, **kwargs), Access.GLANCE)

    async def read(self, query: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(self.run, lambda tx: query(tx, *args, **kwargs))

    async def write(self, query: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(self.run, lambda tx: query(tx, *args, **kwargs), Access.WRITE)

    def transaction(self, *, write: bool = False) -> AbstractContextManager[Transaction]:
        return self._open(Access.WRITE if write else Access.READ)

    @contextmanager
    def _open(self, access: Access) -> Iterator[Transaction]:
        with self._write_turn if access is Access.WRITE else nullcontext(), _begin(self.engine, access) as connection:
            yield Transaction(connection, self.run_id)

    def run(self, query: Callable[[Transaction], T], access: Access = Access.READ) -> T:
        # Every write is idempotent, so one whose commit was never confirmed can be repeated.
        for attempt in Retrying(
            retry=retry_if_exception(_is_outage),
            stop=stop_after_delay(0 if self._sqlite else OUTAGE_SECONDS),
            wait=wait_exponential(0.1, max=2),
            reraise=True,
        ):
            with attempt, self._open(access) as tx:
                result = query(tx)
        return result


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, OperationalError) or (isinstance(error, DBAPIError) and error.connection_invalidated)


def open_database(url: str, default: Path) -> sql.Engine:
    """Connect, and bring the schema up to date."""
    try:
        address = sql.make_url(url) if url else sql.URL.create("sqlite", database=str(default))
    except (ArgumentError, ValueError):
        raise FatalError("store.url is not a URL; write postgresql://user@host/database or sqlite:///file") from None
    if "@" in (address.host or ""):
        # The rest of the password would be shown as the host's name.
        raise FatalError("store.url has an @ in its password; write it as %40")
    backend = address.get_backend_name()
    if backend not in ("sqlite", "postgresql", "postgres"):
        raise FatalError(f"store.url names {backend}, and only sqlite and postgresql are supported")
    if backend == "sqlite" and address.database in (None, "", ":memory:"):
        raise FatalError("store.url must name a file, since the store is the run's only record")
    engine = _sqlite_engine(address) if backend == "sqlite" else _postgres_engine(address)
    try:
        _migrate(engine)
    except DBAPIError as error:
        cause = first_line(error.orig or error)
        kind = FatalError if backend == "sqlite" else TryAgainError
        raise kind(f"cannot open the store {public_url(engine)} ({cause}); check it, and store.url") from None
    return engine


def public_url(engine: sql.Engine) -> str:
    url = engine.url.difference_update_query(["password", "sslpassword"])
    return url._replace(password=None, drivername=url.get_backend_name()).render_as_string()


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _postgres_engine(address: sql.URL) -> sql.Engine:
    defaults = {name: value for name, value in CONNECTION.items() if name not in address.query}
    engine = sql.create_engine(
        address.set(drivername="postgresql+psycopg"), json_serializer=_json, connect_args=defaults
    )

    @sql.event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        if (encoding := connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            connection.close()
            raise FatalError(f"the store's database is in {encoding}, which cannot hold all text; create it as UTF8")
        # A frozen worker must not keep its row locks from the one that replaces it.
        connection.execute(f"SET idle_in_transaction_session_timeout = '{FROZEN_SECONDS}s'")
        # The default compression costs more than everything else that the server does with a group.
        connection.execute(
            "SELECT set_config(name, 'lz4', false) FROM pg_settings "
            "WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)"
        )
        connection.commit()

    return engine


def _sqlite_engine(address: sql.URL) -> sql.Engine:
    address = address.set(database=str(Path(address.database or "").resolve()))
    options = {"timeout": OUTAGE_SECONDS, "isolation_level": None}
    engine = sql.create_engine(address, json_serializer=_json, connect_args=options)

    @sql.event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON")

    return engine


@contextmanager
def _begin(engine: sql.Engine, access: Access) -> Iterator[sql.Connection]:
    with engine.connect() as connection:
        if engine.dialect.name == "postgresql":
            connection.execution_options(isolation_level=access.value)
        elif access is not Access.GLANCE:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if access is Access.WRITE else "BEGIN")
        yield connection
        connection.commit()


def _migrate(engine: sql.Engine) -> None:
    with _begin(engine, Access.READ) as connection:
        versioned = sql.inspect(connection).has_table("streamrl_schema")
        found = connection.exec_driver_sql("SELECT version_num FROM streamrl_schema").scalar() if versioned else ""
    if found == REVISION:
        return
    if found and found > REVISION:
        raise FatalError(f"the store {public_url(engine)} was written by a newer streamrl; upgrade this one")

    # Imported late, since it would slow every report.
    from alembic import command, config

    with _begin(engine, Access.WRITE) as connection:
        if engine.dialect.name == "postgresql":
            connection.execute(sql.select(sql.func.pg_advisory_xact_lock(MIGRATION_LOCK)))
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "streamrl.store:migrations")
        command.upgrade(settings, "head")
