"""Taking in more prompts than fit in memory."""

from collections.abc import Iterator
from itertools import islice

from streamrl.prompts import Prompt
from streamrl.store import history
from streamrl.store.database import Transaction

PROMPTS_AN_INSERT = 2000
CACHE_KIB = 64 * 1024


def add_training_prompts(tx: Transaction, prompts: Iterator[Prompt]) -> None:
    tx.take_long()
    if tx.connection.dialect.name == "sqlite":
        # Ids arrive in no order, so a small cache would write each page of their index again and again.
        tx.connection.exec_driver_sql(f"PRAGMA cache_size = -{CACHE_KIB}")
    for number, batch in enumerate(iter(lambda: list(islice(prompts, PROMPTS_AN_INSERT)), []), start=1):
        history.add_prompts(tx, "train", batch)
        tx.note_growth(number)
