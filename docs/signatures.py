"""Gives the API reference the constructors that classes inherit, or that equinox writes."""

import inspect
from typing import Any

import griffe


class Constructors(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        if "__init__" in cls.members or not cls.parent.is_module:
            return
        constructor = griffe.dynamic_import(cls.path).__init__
        if inspect.isfunction(constructor):
            parameters = map(_parameter, inspect.signature(constructor).parameters.values())
            function = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
            cls.set_member("__init__", function)


def _parameter(real: inspect.Parameter) -> griffe.Parameter:
    default = None if real.default is real.empty else repr(real.default).replace("<factory>", "...")
    kind = griffe.ParameterKind[real.kind.name.lower()]
    return griffe.Parameter(real.name, kind=kind, default=default)
