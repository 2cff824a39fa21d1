"""A digest of models and functions that is the same in every process.

Like a saved model, it knows classes by their public names and fields by theirs. So a checkpoint
still resumes after a class has moved, or its fields have a new order or a new one that is None.
"""

import ast
import hashlib
import inspect
import textwrap
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import jax
import numpy as np

from gamp_jax import checks
from gamp_jax.functions import reachable
from gamp_jax.models.catalogue import public_name


def digest(root: Any) -> bytes:
    found = hashlib.sha256()
    for value, _ in reachable(root):
        if isinstance(value, FunctionType):
            value = _text(value.__code__)
        elif isinstance(value, type):
            value = public_name(value) or value.__name__
        elif checks.is_key(value):
            value = jax.random.key_data(value)
        values = np.asarray(value)
        if values.dtype.kind in "fc":
            # In float32, so that another machine's last bit is no change.
            values = values.astype(np.complex64 if values.dtype.kind == "c" else np.float32)
        found.update(str(values.shape).encode())
        found.update(
            repr(values.tolist()).encode() if values.dtype.kind in "OU" else values.tobytes()
        )
    return found.digest()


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
