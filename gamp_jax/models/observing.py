"""Checks that every model's `observe` shares."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Array

from gamp_jax import checks
from gamp_jax.engine.ensembles import Independent
from gamp_jax.engine.transports.explicit import Link
from gamp_jax.engine.vertex import Vertex
from gamp_jax.factors.base import AbstractOutput
from gamp_jax.matrices.design import DOUBTS, Design, design_of
from gamp_jax.matrices.matrix import AbstractMatrix
from gamp_jax.matrices.measuring import measure, readable
from gamp_jax.numerics import cast, contract


def observed_link(
    name: str, values: Any, ensemble: Independent, y: Any = None, allow_complex: bool = False
) -> tuple[Link, Design]:
    """A user's matrix, whose scale is measured and whose structure the ensemble states."""
    values = readable(name, values, y)
    matrix, mean_square = measure(name, values, allow_complex)
    ensemble.check_shape(name, matrix.shape)
    design = design_of(values) if type(ensemble) is Independent else "unchecked"
    return measured_link(matrix, mean_square, ensemble), design


def measured_link(matrix: AbstractMatrix, mean_square: Array, ensemble: Independent) -> Link:
    if (structure := cast(ensemble, mean_square.dtype).structure(None)) is not None:
        mean_square /= contract(structure.source.levels(), structure.target.levels())
    return Link(matrix, mean_square)


def observations(output: AbstractOutput, y: Any, link: Link) -> Array:
    y, (rows, columns) = output.encode(y), link.matrix.shape
    checks.shape(f"For a {rows}×{columns} matrix, y", y, (rows,) if y.ndim < 2 else (rows, None))
    checks.count("The number of observations", y.size)
    if not checks.is_traced((y, link)) and (size := float(np.abs(np.nan_to_num(y)).max())) > 0:
        checks.scale("y", size, link.variance.dtype)
        if (norm := (float(link.variance) * columns) ** 0.5) > 0:
            checks.scale("y divided by the matrix", size / norm, link.variance.dtype)
    return checks.owned(y)


def known_truth(
    vertex: Vertex, truth: Any, shape: tuple[int, ...], allow_complex: bool = False
) -> dict[Vertex, Array]:
    if truth is None:
        return {}
    truth = checks.finite("truth", truth, allow_complex)
    checks.shape("truth", truth, shape)
    return {vertex: truth}


def worst(designs: Iterable[Design]) -> Design:
    return min(designs, key=lambda design: (design not in DOUBTS, design == "independent"))
