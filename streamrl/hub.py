"""Finding a model's files, in a folder or on the Hugging Face hub."""

import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import DryRunError, HFValidationError
from huggingface_hub.utils.tqdm import tqdm

from streamrl.errors import FatalError, first_line

DESCRIPTION_FILES = ["*.json", "*.jinja", "merges.txt", "*.model"]
WEIGHT_FILES = ["model*.safetensors"]


class _Bar(tqdm):
    """Shown only on a terminal, and only for a download that takes a while."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 2, "leave": False, "disable": not sys.stderr.isatty()})  # type: ignore[no-untyped-call]


@cache
def _commit(model: str) -> str:
    """The commit that transformers would load. A mirror's API can name another one, which it does not hold."""
    return Path(hf_hub_download(model, "config.json", tqdm_class=_Bar)).parent.name


def bytes_to_download(model: str) -> int:
    """The size of the weights that are not on disk yet. A hub that cannot say is left for the download to report."""
    if not Path(model).is_dir():
        with suppress(OSError, DryRunError):
            files = snapshot_download(
                model, revision=_commit(model), allow_patterns=WEIGHT_FILES, dry_run=True, tqdm_class=_Bar
            )
            return sum(file.file_size or 0 for file in files if file.will_download)
    return 0


@cache
def model_folder(model: str, *, weights: bool) -> Path:
    """Without `weights`, only the config and the tokenizer are downloaded."""
    folder = Path(model)
    if not folder.is_dir():
        try:
            patterns = DESCRIPTION_FILES + (WEIGHT_FILES if weights else [])
            folder = Path(
                snapshot_download(
                    model, revision=_commit(model), allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=_Bar
                )
            )
        except HFValidationError:
            raise FatalError(f"unknown model {model}: there is no such folder") from None
        except OSError as error:
            raise FatalError(
                f"unknown model {model}: it is not a folder, and the Hugging Face hub did not serve it "
                f"({first_line(error)}); check the name, the network and HF_TOKEN"
            ) from None
    for needed in ["config.json", "tokenizer.json", *(WEIGHT_FILES if weights else [])]:
        if not any(folder.glob(needed)):
            raise FatalError(f"{model} is not a usable model: it has no {needed}")
    return folder
