"""A sweep's file of format version 1 is migrated here, so that it can be resumed.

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

import equinox as eqx

from gamp_jax.run.trajectory import Observable
from gamp_jax.sweeps.fingerprints import PlainValue, digest, plain_values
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
"""A function from one of these packages enters a digest by its name, and not by its text."""


def migrated(
    stored: dict[str, object], current: dict[str, object], grid: Grid, record: Observable | None
) -> dict[str, object]:
    """Return the `stored` configuration of version 1, in a form that compares with `current`.

    The old digests of the grid's models and of `record` are computed again. Each stored digest that
    matches is replaced by its entry in `current`, and any other stays and so shows as a change.
    """
    models = hashlib.sha256()
    for index in range(grid.count):
        models.update(_digest(grid.model(index)))
    digests = {"models": models.hexdigest(), "record": _digest(record).hex()}
    return stored | {name: current[name] for name in digests if stored[name] == digests[name]}


def _digest(root: object) -> bytes:
    """Return the digest of version 1 for a model or a function, which covers the user's code."""
    seen: dict[int, object] = {}

    def describe(value: object) -> Iterator[PlainValue]:
        """Yield the source and the values that stand for a function or an object."""
        if isinstance(value, eqx.Module):
            yield from plain_values(_methods(type(value)), describe)
        elif isinstance(value, partial):
            yield from plain_values((value.func, value.args, value.keywords), describe)
        elif id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, FunctionType) and _is_users(value.__globals__.get("__name__")):
                yield _normalised_source(value.__code__)
                yield from plain_values(_outer_values(value), describe)
            else:
                yield str(getattr(value, "__name__", type(value).__name__))
                yield from plain_values(_attributes(value), describe)

    return digest(root, describe)


@lru_cache(maxsize=256)
def _normalised_source(code: CodeType) -> str:
    """Return a function's source without its layout and comments.

    A lambda, or a function that has no file, gives its bytecode and constants instead.
    """
    try:
        if code.co_name != "<lambda>":
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, SyntaxError):  # It has no file.
        pass
    constants = [_normalised_source(c) if inspect.iscode(c) else repr(c) for c in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


def _is_users(module: str | None) -> bool:
    """Return whether the named module is neither a standard one nor from one of `_LIBRARIES`."""
    package = (module or "").partition(".")[0]
    return package not in _LIBRARIES and (
        package == "__main__" or package not in sys.stdlib_module_names
    )


def _methods(kind: type) -> list[object]:
    """Return the methods and the constants that a user defined in a class and in its bases."""
    own = [base for base in kind.__mro__ if _is_users(base.__module__)]
    return [
        getattr(member, "method", member)  # Equinox wraps methods.
        for base in own
        for name, member in vars(base).items()
        if name == "__call__" or not name.startswith(("__", "_abc"))
    ]


def _attributes(value: object) -> list[object]:
    """Return the parts that decide what a method, property, class or other object does."""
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


def _outer_values(function: FunctionType) -> list[object]:
    """Return the values that `function` reads from outside its own body.

    They come from its defaults, its closure, its module, and the user's other modules.
    """
    names, codes = [], [function.__code__]
    for code in codes:
        names += code.co_names
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
    values: list[object] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            values.append(cell.cell_contents)
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [vars(x) for x in values if isinstance(x, ModuleType) and _is_users(x.__name__)]
    return values + [module[name] for module in modules for name in names if name in module]
