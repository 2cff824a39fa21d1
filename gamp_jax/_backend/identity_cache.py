"""The cache of what is computed from one object, such as a matrix's factorisation."""

import weakref
from collections.abc import Callable, Hashable
from typing import Concatenate, ParamSpec, TypeVar

Owner = TypeVar("Owner")
Settings = ParamSpec("Settings")
Result = TypeVar("Result")


def cached_by_identity(
    function: Callable[Concatenate[Owner, Settings], Result],
) -> Callable[Concatenate[Owner, Settings], Result]:
    """Decorate `function` to keep each result for as long as its first argument lives.

    That argument is known by its identity, and may be any object that allows weak references. The
    others must be hashable. A result must not refer to the first argument, or neither is freed.
    """
    results: dict[Hashable, Result] = {}

    def kept(owner: Owner, /, *settings: Settings.args, **named: Settings.kwargs) -> Result:
        if (key := (id(owner), settings, *named.items())) not in results:
            result = function(owner, *settings, **named)
            weakref.finalize(owner, results.pop, key, None)
            results[key] = result
        return results[key]

    return kept
