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
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import TypeVar

import equinox as eqx
import jax
import jaxlib.version
import numpy as np
from jax.experimental import serialize_executable
from jax.stages import Compiled
from jaxtyping import Array, PyTree

from gamp_jax._backend import devices
from gamp_jax._backend.compiler_options import CompilerOptions
from gamp_jax._utils.files import read_cached, remove_leftovers, source_digest, write_cached

Result = TypeVar("Result")

_UNPICKLABLE = pickle.PicklingError, AttributeError, TypeError, NotImplementedError, ValueError


def _prepare_lapack() -> None:
    """Make jaxlib load LAPACK, which it otherwise does only as it lowers a call to it."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(2, dtype=np.float32))


PREPARATIONS: dict[str, list[Callable[[], object]]] = {"lapack": [_prepare_lapack]}
"""These functions make each routine outside XLA ready in a process that has traced nothing.

A program that calls any other routine is not stored.
"""


class DiskProgramCache:
    """A `DiskProgramCache` keeps each compiled program as one file in a folder.

    A file is named by a digest of the function's name, the options, the structure and shapes of the
    arguments, and the environment. The files are pickles, so the folder must be trusted. Making a
    cache turns JAX's own off, for the whole process.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._loaded = folder, {}
        remove_leftovers(folder)
        # A program that came from JAX's cache would be saved again without its machine code.
        jax.config.update("jax_enable_compilation_cache", False)

    def program(
        self,
        function: Callable[..., Result],
        options: CompilerOptions,
        arguments: tuple[PyTree, ...],
    ) -> Callable[..., Result] | None:
        """Return `function` compiled for arguments like these, from its file if there is one.

        Return None if the arguments cannot be pickled, since the program then has no name.
        """
        leaves, structure = jax.tree.flatten(arguments)
        kinds = [repr(jax.typeof(x)) if eqx.is_array(x) else (x,) for x in leaves]
        named = function.__module__, function.__qualname__, options, jax.enable_x64.value
        try:
            name = hashlib.sha256(pickle.dumps((_environment(), named, structure, kinds)))
        except _UNPICKLABLE:
            return None
        if (path := self._folder / f"{name.hexdigest()}.program") not in self._loaded:
            self._loaded[path] = _load(path) or _compile_and_store(
                path, function, options, arguments
            )
        executable, outputs = self._loaded[path]

        def run(*arguments: PyTree) -> Result:
            return _filled(outputs, executable(*_arrays(arguments)))

        return run


class _Hole:
    """This class marks an array's place in a pytree that is pickled.

    `equinox.partition` would need the tree's structure, which pickling breaks.
    """


def _arrays(tree: PyTree) -> list[Array]:
    """Return the arrays among the leaves of `tree`."""
    return [leaf for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)]


def _emptied(tree: PyTree) -> PyTree:
    """Return `tree` with `_Hole` in place of each array."""
    return jax.tree.map(lambda leaf: _Hole if eqx.is_array(leaf) else leaf, tree)


def _filled(emptied: PyTree, arrays: Iterable[Array]) -> PyTree:
    """Return the `emptied` tree with the `arrays` in its holes, in order."""
    given = iter(arrays)
    return jax.tree.map(lambda leaf: next(given) if leaf is _Hole else leaf, emptied)


def _compile_and_store(
    path: Path,
    function: Callable[..., PyTree],
    options: CompilerOptions,
    arguments: tuple[PyTree, ...],
) -> tuple[Compiled, PyTree]:
    """Compile `function`, and store it at `path` if another process could run it.

    Return the executable, which maps arrays to arrays, and the emptied tree of its result.
    """
    inputs, outputs = _emptied(arguments), []

    def flat(*arrays: Array) -> list[Array]:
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


def _load(path: Path) -> tuple[Compiled, PyTree] | None:
    """Return a stored executable and the emptied tree of its result, or None if unusable."""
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
def _environment() -> tuple[object, ...]:
    """Return the source, settings, versions and hardware on which machine code depends."""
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
    """Return the CPU's features as text: machines with one folder, or one name, may differ."""
    from numpy._core._multiarray_umath import __cpu_features__

    return repr(__cpu_features__)
