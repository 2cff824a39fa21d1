"""The command reads a model from text such as `GLM(Gaussian(), Sign(), alpha=2)`, and runs no code.

A bare name is looked up by the argument that it fills, so `Gaussian` is a prior or a channel as its
place demands.
"""

import ast
import difflib
import inspect
import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gamp_jax import channels, denoisers, ensembles, losses, models, penalties, priors
from gamp_jax.cli.data_files import read_array
from gamp_jax.cli.failures import print_diagnostic
from gamp_jax.cli.tables import DenseOrSparse
from gamp_jax.models.base import AbstractModel
from gamp_jax.storage import archives

_MODULES = models, priors, channels, penalties, losses, denoisers, ensembles
"""A model may use whatever these modules export. Of two equal names, the earlier module's wins."""
_PREFERRED = {
    "prior": priors,
    "left": priors,
    "denoiser": priors,
    "channel": channels,
    "layers": channels,
    "loss": losses,
    "ensemble": ensembles,
    "entries": ensembles,
}
"""A name that fills one of these arguments is looked up first in the module given here."""
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: lambda base, exponent: (1.0 * base) ** exponent,
}
"""A model may use these operators. A power is a float, so that no huge integer is computed."""
_MOST_CHARACTERS = 10_000
"""A longer text is refused before it is parsed."""


class Expression:
    """An `Expression` is the parsed text of a model. Calling it builds the model.

    The call takes a value for each of the `variables`, by name.
    """

    def __init__(self, text: str, folder: Path = Path()) -> None:
        """Parse `text`. The files that `read("…")` and `load("…")` name are found from `folder`."""
        if len(text) > _MOST_CHARACTERS:
            raise ValueError(f"A model may have {_MOST_CHARACTERS:,} characters: use read('file').")
        try:
            self.tree = ast.parse(f"({text.strip()}\n)", mode="eval").body
        except (SyntaxError, RecursionError, MemoryError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise ValueError(f"Cannot read the model {text!r:.200}: {cause}.") from None
        calls = [node for node in ast.walk(self.tree) if isinstance(node, ast.Call)]
        callees = {id(part) for call in calls for part in ast.walk(call.func)}
        names = [
            n.id for n in ast.walk(self.tree) if isinstance(n, ast.Name) and id(n) not in callees
        ]
        self.variables, self.folder = list(dict.fromkeys(names)), folder
        """The variables are the names that the text uses and does not call, such as `alpha`."""
        self._arrays: dict[str, DenseOrSparse] = {}
        self.files = [
            folder / str(call.args[0].value)
            for call in calls
            if ast.unparse(call.func) in ("read", "load")
            and call.args
            and isinstance(call.args[0], ast.Constant)
        ]
        """The text reads or loads these files."""

    def __call__(self, /, **values: object) -> AbstractModel:
        model = self._evaluate(self.tree, values, "")
        if not isinstance(model, AbstractModel):
            raise ValueError(f"{ast.unparse(self.tree)} is not a model: one of {models.__all__}.")
        return model

    def _evaluate(self, node: ast.expr, values: Mapping[str, object], argument: str) -> object:
        """Return the value of a node of the syntax tree, given the `values` of the variables.

        `argument` names the argument that the node fills, which decides what a name like `Gaussian`
        means. Any syntax but constants, lists, arithmetic and calls of known parts is refused.
        """
        match node:
            case ast.Constant(int(value)) if value >= 2**31:  # No count can be so large.
                return float(value)
            case ast.Constant(value):
                return value
            case ast.List(items) | ast.Tuple(items):
                return [self._evaluate(item, values, argument) for item in items]
            case ast.Name(name) if name in values:
                return values[name]
            case ast.Name(name):
                raise ValueError(
                    f"The model uses {name}, which has no value. A part is written {name}()."
                )
            case ast.UnaryOp(ast.USub(), operand):
                return -self._number(operand, values)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._number(operand, values)
            case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
                return _ARITHMETIC[type(sign)](
                    self._number(left, values), self._number(right, values)
                )
            case ast.Call(ast.Name("read"), [ast.Constant(str(name))]):
                return self._read(name)
            case ast.Call(ast.Name("load"), [ast.Constant(str(name))]):
                return archives.load(self.folder / name)
            case ast.Call(callee, given, keywords):
                part = _find_part(ast.unparse(callee), argument)
                try:
                    bound = inspect.signature(part).bind(
                        *given, **{str(k.arg): k.value for k in keywords}
                    )
                except TypeError as error:
                    raise ValueError(f"In {ast.unparse(node)}: {error}.") from None
                return part(**{k: self._evaluate(v, values, k) for k, v in bound.arguments.items()})
        raise ValueError(f"A model cannot contain {ast.unparse(node)}.")

    def _read(self, name: str) -> DenseOrSparse:
        """Return the array in a file, which is read once however many models are made."""
        if name not in self._arrays:
            table = read_array(self.folder / name)
            if table.left_out:
                print_diagnostic(
                    f"Warning: Of {name}, these columns are left out: {', '.join(table.left_out)}."
                )
            if table.skipped_lines:
                print_diagnostic(
                    f"Warning: Of {name}, these lines are skipped: {table.skipped_lines}."
                )
            self._arrays[name] = table.values
        return self._arrays[name]

    def _number(self, node: ast.expr, values: Mapping[str, object]) -> Any:
        """Return the value of an operand of arithmetic, and refuse text or a list."""
        if isinstance(value := self._evaluate(node, values, ""), str | bytes | list):
            raise ValueError(f"Arithmetic needs numbers, not {ast.unparse(node)}.")
        return value


def _find_part(name: str, argument: str) -> Callable[..., object]:
    """Return the class or function called `name`, for use as the named `argument` of a call.

    The name may be bare or have its module before it, as in `channels.Gaussian`.
    """
    known = {}
    for module in (*_MODULES[::-1], *filter(None, [_PREFERRED.get(argument)])):
        prefix = module.__name__.rpartition(".")[2]
        for each in module.__all__:
            known[each] = known[f"{prefix}.{each}"] = getattr(module, each)
    if argument == "loss":
        known |= {
            each: getattr(channels, each) for each in channels.__all__ if each not in losses.__all__
        }
    if name not in known:
        close = difflib.get_close_matches(name, known, 1)
        raise ValueError(
            f"There is no part called {name}." + (f" Did you mean {close[0]}?" if close else "")
        )
    return known[name]
