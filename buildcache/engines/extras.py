"""Imports the libraries that come with an extra."""

import importlib
from typing import Any

from buildcache.errors import EngineError


def require(module_name: str, extra: str) -> Any:
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise EngineError(
            f"cannot import {module_name} ({error}): "
            f'run pip install ".[{extra}]" in a clone of buildcache'
        ) from None
