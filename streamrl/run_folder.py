"""A run's folder. Weights and checkpoints have unique names, and count only once the store names them."""

import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from streamrl.errors import FatalError

WEIGHTS_FILE = "model.safetensors"
HEAD_FILE = "untied_head.safetensors"


def kept_versions(max_lag: int) -> int:
    """The learner can get `max_lag + 1` versions ahead of one that an engine is still loading."""
    return max_lag + 2


class Identity(msgspec.Struct, frozen=True):
    run_id: str
    store_url: str
    """Without its password. Empty for the folder's own database."""
    machine: str
    """The boot id of the last scheduler's machine, which its containers share."""
    folder: str
    """Where that scheduler found the run."""


def this_machine() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Shelf:
    """A folder of the learner's snapshots."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def writing(self, step: int, lease: int) -> Iterator[Path]:
        """A new folder, whose files are safely on disk when the block ends."""
        folder = self.path / f"step{step:06d}-lease{lease}-{secrets.token_hex(4)}"
        folder.mkdir(parents=True)
        try:
            yield folder
            for path in (*folder.iterdir(), folder, self.path):
                _sync(path)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def prune(self, keep: Collection[str], lease: int) -> None:
        for folder in self.path.glob("step*-lease*-*"):
            # A later lease is a successor's, whose folders this learner knows nothing about.
            if folder.name not in keep and int(folder.name.split("-")[1].removeprefix("lease")) <= lease:
                shutil.rmtree(folder, ignore_errors=True)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).resolve()
        self.weights = Shelf(self.path / "weights")
        self.checkpoints = Shelf(self.path / "checkpoints")
        self.database = self.path / "store.db"
        self.locks = self.path / "locks"
        self.logs = self.path / "logs"
        self.metrics = self.path / "metrics"
        self._identity_file = self.path / "run.json"

    def create(self) -> None:
        try:
            self.locks.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FatalError(f"cannot make run.dir {self.path}: {error.strerror}") from None

    def read_identity(self) -> Identity | None:
        if not self._identity_file.exists():
            return None
        return msgspec.json.decode(self._identity_file.read_bytes(), type=Identity)

    def copied_from(self) -> Path | None:
        """The run's own folder, if it is still there and this is another."""
        if identity := self.read_identity():
            first = RunFolder(identity.folder)
            with suppress(OSError):
                if (other := first.read_identity()) and other.run_id == identity.run_id:
                    return None if first.path.samefile(self.path) else first.path
        return None

    def write_identity(self, identity: Identity) -> None:
        write_whole(self._identity_file, msgspec.json.encode(identity))


def write_whole(file: Path, content: bytes) -> None:
    """After a crash, the file is as it was or as it should be."""
    draft = file.with_name(f".{secrets.token_hex(4)}.new")
    try:
        draft.write_bytes(content)
        _sync(draft)
        draft.replace(file)
        _sync(file.parent)
    except OSError as error:
        raise FatalError(f"cannot write {file}: {error.strerror}") from None


@contextmanager
def alone_in(place: Path, lock_file: Path) -> Iterator[None]:
    lock = FileLock(lock_file, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise FatalError(f"{place} is in use by another streamrl command") from None
    except OSError as error:
        raise FatalError(f"cannot write to {place}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
