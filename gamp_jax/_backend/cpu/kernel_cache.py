"""numba's decorators with the library's settings, and a cache on disk that processes can share."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numba
import numba.extending
import numpy as np
from numba.core import caching, serialize
from numba.core.ccallback import CFunc
from numba.core.typing.templates import Signature

from gamp_jax._utils.files import read_cached, remove_leftovers, source_digest, write_cached

carray: Any = numba.carray  # pyright: ignore[reportPrivateImportUsage]
intrinsic: Any = numba.extending.intrinsic

Function = TypeVar("Function", bound=Callable[..., object])

_REORDERED_SUMS = {"reassoc", "contract", "nsz"}
"""These flags are enough to vectorise a sum, while NaN and infinity still pass through."""
_OPTIONS: dict[str, Any] = {"fastmath": _REORDERED_SUMS, "error_model": "numpy"}
_SOURCES = source_digest(Path(__file__).parent).encode()
"""A kernel holds the code of all that it calls, so a change to any file here makes it stale."""


def jitted(function: Function) -> Function:
    """Decorate `function` to be compiled by numba, cached on disk, and run without the GIL."""
    return _with_cache(numba.njit(nogil=True, **_OPTIONS)(function), function)


def as_c_function(function: Callable[..., object], signature: Signature) -> CFunc:
    """Return `function` compiled as a C function with this `signature`, and cached on disk.

    It stands for `numba.cfunc`, which would compile before the cache could be set.
    """
    made = CFunc(function, (signature.args, signature.return_type), {}, dict(_OPTIONS))
    _with_cache(made, function).compile()
    return made


def _with_cache(dispatcher: Any, function: Callable[..., object]) -> Any:
    """Return numba's `dispatcher` for `function`, with the library's cache if one is possible."""
    with suppress(RuntimeError):  # No folder can be written.
        dispatcher._cache = _Cache(function)
    return dispatcher


class _Cache(caching.FunctionCache):
    """A `_Cache` is numba's cache, in the folder that numba chooses, but kept in `_Files`."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        self._cache_file = _Files(Path(self.cache_path), self._impl.filename_base)

    def save_overload(self, sig: object, data: object) -> None:
        """Store the code for one signature, unless the disk refuses it."""
        with suppress(OSError):  # numba tries the folder again, which may have become full.
            super().save_overload(sig, data)


class _Files:
    """`_Files` keeps one file for each compiled signature of a function, named after it.

    numba numbers its files through an index that has no lock, so two processes can give one number
    to different code. It also checks no contents, and watches only the function's own source file.
    """

    def __init__(self, folder: Path, stem: str) -> None:
        self._folder, self._stem = folder, stem

    def load(self, key: object) -> object:
        """Return the code stored for numba's `key`, or None if it is missing, damaged or stale."""
        contents = read_cached(self._path(key), _SOURCES)
        return None if contents is None else pickle.loads(contents)

    def save(self, key: object, data: object) -> None:
        """Store the compiled code `data` under numba's `key`."""
        remove_leftovers(self._folder, self._path(key).name)
        write_cached(self._path(key), _SOURCES, serialize.dumps(data))

    def _path(self, key: object) -> Path:
        """Return the file for numba's `key`, under these versions of numba and NumPy."""
        name = hashlib.sha256(repr((key, numba.__version__, np.__version__)).encode())
        return self._folder / f"{self._stem}.{name.hexdigest()[:24]}.kernel"
