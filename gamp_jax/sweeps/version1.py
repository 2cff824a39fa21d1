"""The migration of a sweep's file from version 1.

That version has no `functions`. In its configuration, `models` and `record` are digests that also
cover the text of the user's functions, and the values that their closures and globals hold. Nothing
here may change what those digests are.
"""

import ast
import contextlib
import hashlib
import inspect
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import equinox as eqx

from gamp_jax.sweeps.fingerprints import digest, plain_values
from gamp_jax.sweeps.grid import Grid

_LIBRARIES = frozenset(
    [
        "gamp_jax",
        "jax",
        "jaxlib",
        "jaxtyping",
        "equinox",
        "optax",
        "chex",
        "lineax",
        "numpy",
        "scipy",
        "pandas",
        "xarray",
        "sklearn",
        "matplotlib",
        "tqdm",
    ]
)


def migrated(
    stored: dict[str, Any], current: dict[str, Any], grid: Grid, record: Any
) -> dict[str, Any]:
    """Return a `stored` configuration, with the `current` entries for the digests that match."""
    models = hashlib.sha256()
    for index in range(grid.count):
        models.update(_digest(grid.model(index)))
    digests = {"models": models.hexdigest(), "record": _digest(record).hex()}
    return stored | {name: current[name] for name in digests if stored[name] == digests[name]}


def _digest(root: Any) -> bytes:
    seen: dict[int, Any] = {}

    def behind(value: Any) -> Iterator[Any]:
        if isinstance(value, eqx.Module):
            yield from plain_values(_methods(type(value)), behind)
        elif isinstance(value, partial):
            yield from plain_values((value.func, value.args, value.keywords), behind)
        elif id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, FunctionType) and _is_users(value.__globals__.get("__name__")):
                yield _text(value.__code__)
                yield from plain_values(_outer_values(value), behind)
            else:
                yield str(getattr(value, "__name__", type(value).__name__))
                yield from plain_values(_attributes(value), behind)

    return digest(root, behind)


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


def _is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package not in _LIBRARIES and (
        package == "__main__" or package not in sys.stdlib_module_names
    )


def _methods(kind: type) -> list[Any]:
    """And the constants of a user's class, and of its bases."""
    own = [base for base in kind.__mro__ if _is_users(base.__module__)]
    return [
        getattr(member, "method", member)  # Equinox wraps methods.
        for base in own
        for name, member in vars(base).items()
        if name == "__call__" or not name.startswith(("__", "_abc"))
    ]


def _attributes(value: Any) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, type):
        return _methods(value)
    if isinstance(value, SimpleNamespace | Namespace) or _is_users(type(value).__module__):
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        return [getattr(value, "__dict__", slots), _methods(type(value))]
    return [] if isinstance(value, ModuleType) else [getattr(value, "__wrapped__", None)]


def _outer_values(function: FunctionType) -> list[Any]:
    """What `function` reads from its closure, its defaults, its module and the user's others."""
    names, codes = [], [function.__code__]
    for code in codes:
        names += code.co_names
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
    values = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            values.append(cell.cell_contents)
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [vars(x) for x in values if isinstance(x, ModuleType) and _is_users(x.__name__)]
    return values + [module[name] for module in modules for name in names if name in module]
