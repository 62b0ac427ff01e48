"""A user's own functions, which a config names as `module:function` or `file.py:function`."""

import pkgutil
import re
import runpy
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache
from types import MappingProxyType
from typing import Any

from streamrl.errors import FatalError, first_line

Function = Callable[..., Any]

# For each task its own, since two runs in one process may both give a function of the same name.
_given: ContextVar[Mapping[str, Function]] = ContextVar("functions", default=MappingProxyType({}))


def is_function(name: str) -> bool:
    return ":" in name


def name_function(key: str, function: Function) -> str:
    """A name by which a config in this process can give `function` for the setting `key`."""
    name = "python:" + re.sub(r"[^\w.]", "", f"{key}.{getattr(function, '__name__', type(function).__name__)}")
    _given.set({**_given.get(), name: function})
    return name


def load_function(name: str) -> Function:
    return _given.get().get(name) or _import(name)


@cache
def _import(name: str) -> Function:
    place, _, attribute = name.rpartition(":")
    try:
        found: object = runpy.run_path(place)[attribute] if place.endswith(".py") else pkgutil.resolve_name(name)
    except Exception as error:
        raise FatalError(f"cannot load the function {name}: {type(error).__name__}: {first_line(error)}") from None
    if not callable(found):
        raise FatalError(f"{name} is not a function")
    return found
