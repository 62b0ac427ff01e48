"""A model whose replies are kept on disk, so that none is bought twice."""

import sqlite3
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec

from streamrl.config import AdvisorConfig, ModelConfig
from streamrl.engines.base import Advisor, Odds, Question
from streamrl.errors import CutOffError, FatalError
from streamrl.prompts import Conversation

MEMO_FILE = "replies.db"
BUSY_SECONDS = 60


class NotRememberedError(Exception):
    """The model itself is needed."""


class Memo:
    """An advisor. It may have no `model`, since loading one is slow and finished work needs none."""

    def __init__(self, file: Path | None, settings: ModelConfig, model: Advisor | None) -> None:
        self._model, self.has_model = model, model is not None
        self._identity = _identity(settings)
        try:
            self._database = sqlite3.connect(file or ":memory:", BUSY_SECONDS, isolation_level=None)
            self._database.executescript("""
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = NORMAL;
                CREATE TABLE IF NOT EXISTS replies (key BLOB PRIMARY KEY, reply BLOB NOT NULL);
            """)
        except sqlite3.Error as error:
            raise FatalError(f"cannot keep replies in {file}: {error}") from None

    def recall(self, request: object) -> Any:
        row = self._database.execute("SELECT reply FROM replies WHERE key = ?", [self._key(request)]).fetchone()
        return row and msgspec.json.decode(row[0])

    def keep(self, request: object, reply: object) -> None:
        values = [self._key(request), msgspec.json.encode(reply)]
        self._database.execute("INSERT OR IGNORE INTO replies VALUES (?, ?)", values)

    def loaded(self) -> Advisor:
        if self._model is None:
            raise NotRememberedError
        return self._model

    async def answer(self, question: Question) -> str:
        # A reply that ended by itself stands under any limit, so raising the limit buys only those that were cut off.
        request = msgspec.structs.replace(question, sampling=msgspec.structs.replace(question.sampling, max_tokens=0))
        if (reply := self.recall(request)) is not None:
            return str(reply)
        if cut := self.recall(("cut off", question)):
            raise CutOffError(*cut)
        try:
            self.keep(request, reply := await self.loaded().answer(question))
        except CutOffError as error:
            self.keep(("cut off", question), (str(error), error.answer))
            raise
        return reply

    async def choose(self, conversations: Sequence[Conversation], choices: Sequence[str]) -> list[Odds]:
        known = {messages: self.recall((messages, choices)) for messages in conversations}
        if missing := [messages for messages, odds in known.items() if odds is None]:
            for messages, odds in zip(missing, await self.loaded().choose(missing, choices), strict=True):
                known[messages] = odds
                if isinstance(odds, list) and sum(odds) > 0:
                    self.keep((messages, choices), odds)
        return [known[messages] for messages in conversations]

    @asynccontextmanager
    async def sharing(self, leads: Sequence[Conversation]) -> AsyncIterator[None]:
        async with self._model.sharing(leads) if self._model else nullcontext():
            yield

    def close(self) -> None:
        self._database.close()

    def _key(self, request: object) -> bytes:
        return blake2b(msgspec.json.encode([self._identity, request], order="sorted"), digest_size=20).digest()


def _identity(settings: ModelConfig) -> object:
    """A folder goes by its weights, and a served policy by its address too, since a name says little about either."""
    files = sorted(Path(settings.model).glob("*.safetensors"))
    weights = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    if isinstance(settings, AdvisorConfig):
        return settings.model, weights, settings.api_fields
    # A copy of a step's weights is the same policy.
    return Path(settings.model).name if weights else settings.model, weights, settings.urls
