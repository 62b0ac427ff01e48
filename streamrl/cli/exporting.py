"""`streamrl export`."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from streamrl.cli.reporting import open_store
from streamrl.cli.terminal import say
from streamrl.errors import FatalError, first_line
from streamrl.probes import PROBE_FILE
from streamrl.run_folder import HEAD_FILE, RunFolder
from streamrl.store import training


def export_model(path: Path, out: Path) -> None:
    folder = RunFolder(path)
    with open_store(folder).transaction() as tx:
        published = training.published(tx, 1)
    if not published or published[0].version == 0:
        raise FatalError(f"{folder.path} has not finished a step yet, so there are no weights to export")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FatalError(f"{out} exists already; choose a new or empty folder")
    for_servers = shutil.ignore_patterns(HEAD_FILE, PROBE_FILE)
    try:
        out.mkdir(parents=True, exist_ok=True)
        # Copied aside first, so that an interrupted export never looks like a model.
        with TemporaryDirectory(dir=out) as draft:
            shutil.copytree(folder.weights.path / published[0].folder, draft, ignore=for_servers, dirs_exist_ok=True)
            for file in list(Path(draft).iterdir()):
                file.rename(out / file.name)
    except OSError as error:
        raise FatalError(f"cannot export to {out}: {first_line(error)}") from None
    say(f"Wrote version {published[0].version} to {out}")
