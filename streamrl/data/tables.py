"""What `datasets` reads: Parquet files, and data sets in a folder or on the hub. It is slow to import."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from streamrl.config_files import data_source
from streamrl.errors import FatalError, first_line, suggest

BATCH_ROWS = 1000


@dataclass(frozen=True)
class DataSet:
    """`name[:[subset/]split[@revision]]`, where the name is the hub's or a folder's."""

    name: str
    part: str = ""
    revision: str = ""

    @classmethod
    def named(cls, source: str) -> "DataSet":
        found = re.fullmatch(r"(.+):([^@]*)@?(.*)", source)
        return cls(*found.groups()) if found and not Path(source).exists() else cls(source)

    def commit(self) -> str:
        return _resolve(self.name, self.revision)

    def load(self) -> Any:
        from datasets import load_dataset

        subset, _, split = self.part.rpartition("/")
        splits = load_dataset(self.name, subset or None, revision=None if Path(self.name).is_dir() else self.commit())
        split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise FatalError(f"{self.name} has no split {split}; name one after a colon: {suggest(split, splits)}")
        return splits[split]


def is_data_set(source: str) -> bool:
    return Path(DataSet.named(source).name).is_dir() or not Path(data_source(source, Path())).is_absolute()


def is_table(source: str) -> bool:
    return source.lower().endswith(".parquet") or is_data_set(source)


def read_table(source: str) -> Iterator[dict[str, Any]]:
    import datasets

    datasets.disable_progress_bars()
    # It logs an error before it raises it.
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    with _reading(source):
        if is_data_set(source):
            table = DataSet.named(source).load()
        else:
            table = datasets.IterableDataset.from_parquet(glob.escape(source), batch_size=BATCH_ROWS)
        for batch in table.iter(BATCH_ROWS):
            yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


@cache
def _resolve(name: str, revision: str) -> str:
    """Once in a process, so that the commit that a run records is the one that it reads."""
    from huggingface_hub import HfApi

    with _reading(name):
        return HfApi().resolve_revision(name, repo_type="dataset", revision=revision or None).resolved


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except FatalError:
        raise
    # The hub's client, `datasets` and Arrow have no narrower base class in common.
    except Exception as error:
        local = Path(source).is_absolute() or Path(source).exists()
        advice = "" if local else "; it is no local file, so check the name, the network and HF_TOKEN"
        raise FatalError(f"cannot read the data {source}: {first_line(error.__cause__ or error)}{advice}") from None
