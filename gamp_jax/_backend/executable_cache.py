"""Compiled programs kept on disk, so that a second run of the command traces nothing.

JAX's own cache saves compiling, but not tracing, which takes longer than a small job itself. Only
the command turns this on: its models hold no function but the library's, whose files are known.
"""

import contextlib
import hashlib
import os
import pickle
import platform
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jaxlib.version
import numpy as np
from jax.experimental import serialize_executable

from gamp_jax._backend import devices
from gamp_jax._utils.files import read_cached, remove_leftovers, source_digest, write_cached

_UNPICKLABLE = pickle.PicklingError, AttributeError, TypeError, NotImplementedError, ValueError


def _prepare_lapack() -> None:
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(2, dtype=np.float32))


PREPARATIONS: dict[str, list[Callable[[], Any]]] = {"lapack": [_prepare_lapack]}
"""For each routine outside XLA, what makes it ready where nothing is traced. A program that calls
any other is not kept."""


class ExecutableCache:
    def __init__(self, folder: Path) -> None:
        self._folder, self._loaded = folder, {}
        remove_leftovers(folder)
        # A program that came from JAX's cache would be saved again without its machine code.
        jax.config.update("jax_enable_compilation_cache", False)

    def program(self, function: Any, options: Any, arguments: Any) -> Callable[..., Any] | None:
        """`function` for arguments like these, or None if they cannot be named."""
        leaves, structure = jax.tree.flatten(arguments)
        kinds = [repr(jax.typeof(x)) if eqx.is_array(x) else (x,) for x in leaves]
        named = function.__module__, function.__qualname__, options, jax.enable_x64.value
        try:
            name = hashlib.sha256(pickle.dumps((_circumstances(), named, structure, kinds)))
        except _UNPICKLABLE:
            return None
        if (path := self._folder / f"{name.hexdigest()}.program") not in self._loaded:
            self._loaded[path] = _read(path) or _made(path, function, options, arguments)
        executable, outputs = self._loaded[path]

        def run(*arguments: Any) -> Any:
            return _filled(outputs, executable(*_arrays(arguments)))

        return run


class _Hole:
    """Stands for an array. `equinox.partition` needs a tree's structure, which pickling breaks."""


def _arrays(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)]


def _emptied(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: _Hole if eqx.is_array(leaf) else leaf, tree)


def _filled(emptied: Any, arrays: Any) -> Any:
    given = iter(arrays)
    return jax.tree.map(lambda leaf: next(given) if leaf is _Hole else leaf, emptied)


def _made(path: Path, function: Any, options: Any, arguments: Any) -> tuple[Any, Any]:
    inputs, outputs = _emptied(arguments), []

    def flat(*arrays: Any) -> list[Any]:
        result = function(*_filled(inputs, arrays))
        outputs.append(_emptied(result))
        return _arrays(result)

    lowered = jax.jit(flat, compiler_options=options).lower(*_arrays(arguments))
    executable = lowered.compile()
    names = set(re.findall(r"custom_call @(lapack|[\w.]*)", lowered.as_text()))
    if names <= PREPARATIONS.keys():
        with contextlib.suppress(*_UNPICKLABLE):
            preparations = [prepare for name in names for prepare in PREPARATIONS[name]]
            parts = serialize_executable.serialize(executable), outputs[0], preparations
            write_cached(path, b"", pickle.dumps(parts))
    return executable, outputs[0]


def _read(path: Path) -> tuple[Any, Any] | None:
    if (contents := read_cached(path, b"")) is None:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    serialised, outputs, preparations = pickle.loads(contents)
    for prepare in preparations:
        prepare()
    try:
        return serialize_executable.deserialize_and_load(*serialised), outputs
    except jax.errors.JaxRuntimeError:  # Another build of this version of XLA made it.
        return None


@cache
def _circumstances() -> Any:
    """All else on which a program depends."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith(("JAX_", "XLA_")))
    versions = (
        sys.version,
        jax.__version__,
        jaxlib.version.__version__,
        eqx.__version__,
        np.__version__,
    )
    return (
        source_digest(),
        settings,
        versions,
        platform.node(),
        devices.cores(),
        _processor(),
        jax.devices()[0].device_kind,
    )


def _processor() -> str:
    """Machines that share a folder, or a name, may differ in their instructions."""
    from numpy._core._multiarray_umath import __cpu_features__

    return repr(__cpu_features__)
