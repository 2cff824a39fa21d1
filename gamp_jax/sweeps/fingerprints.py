"""A digest of models and functions that is the same in every process."""

import ast
import dataclasses
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

import equinox as eqx
import numpy as np

from gamp_jax.functions import is_users, outer_values


def digest(value: Any) -> bytes:
    found = hashlib.sha256()
    for part in _parts(value, set()):
        found.update(part.encode() if isinstance(part, str) else part)
    return found.digest()


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    if eqx.is_inexact_array(value) or isinstance(value, float):
        # In float32, so that another machine's last bit changes nothing.
        yield f"{np.shape(value)}"
        yield np.asarray(value, np.complex64 if np.iscomplexobj(value) else np.float32).tobytes()
    elif value is None or isinstance(value, int | str | np.ndarray):
        yield repr(np.asarray(value).tolist())
    elif isinstance(value, dict | list | tuple):
        yield f"{len(value)} items"
        for item in (
            sorted(value.items(), key=lambda x: repr(x[0])) if isinstance(value, dict) else value
        ):
            yield from _parts(item, seen)
    elif isinstance(value, partial):
        yield from _parts((value.func, value.args, value.keywords), seen)
    elif isinstance(value, FunctionType) and is_users(value) and id(value) not in seen:
        yield _text(value.__code__)
        yield from _parts((outer_values(value), value.__defaults__), seen | {id(value)})
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield type(value).__name__
        yield from _parts([getattr(value, field.name) for field in dataclasses.fields(value)], seen)
        yield from _parts(vars(type(value)).get("__call__"), seen)
    else:
        yield getattr(value, "__name__", type(value).__name__)


@lru_cache(maxsize=256)
def _text(code: CodeType) -> str:
    """What a function does, whatever its place, its layout and its comments."""
    try:
        if code.co_name != "<lambda>":
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, SyntaxError):  # It has no file.
        pass
    constants = [_text(c) if inspect.iscode(c) else repr(c) for c in code.co_consts]
    return repr((code.co_code, code.co_names, constants))
