"""Checks that every model's `observe` shares."""

from typing import Any

import numpy as np
from jaxtyping import Array

from gamp_jax import checks
from gamp_jax.engine.ensembles import Independent
from gamp_jax.engine.matrix import AbstractMatrix, measure
from gamp_jax.engine.transports.explicit import Link
from gamp_jax.engine.vertex import Vertex
from gamp_jax.factors.base import AbstractOutput
from gamp_jax.numerics import cast, contract


def observed_link(name: str, values: Any, ensemble: Independent) -> Link:
    """A user's matrix, whose scale is measured and whose structure the ensemble states."""
    matrix, mean_square = measure(name, values)
    ensemble.check_shape(name, matrix.shape)
    return measured_link(matrix, mean_square, ensemble)


def measured_link(matrix: AbstractMatrix, mean_square: Array, ensemble: Independent) -> Link:
    if (structure := cast(ensemble, mean_square.dtype).structure(None)) is not None:
        mean_square /= contract(structure.source.levels(), structure.target.levels())
    return Link(matrix, mean_square)


def observations(output: AbstractOutput, y: Any, link: Link) -> Array:
    y, (rows, columns) = output.encode(y), link.matrix.shape
    shape = (rows,) if y.ndim < 2 or 2 not in output.shapes else (rows, None)
    checks.shape(f"For a {rows}×{columns} matrix, y", y, shape)
    if not checks.is_traced((y, link)) and (size := float(np.abs(np.nan_to_num(y)).max())) > 0:
        checks.scale("y", size, link.variance.dtype)
        if (norm := (float(link.variance) * columns) ** 0.5) > 0:
            checks.scale("y divided by the matrix", size / norm, link.variance.dtype)
    return y


def known_truth(vertex: Vertex, truth: Any, shape: tuple[int, ...]) -> dict[Vertex, Array]:
    if truth is None:
        return {}
    truth = checks.finite("truth", truth)
    checks.shape("truth", truth, shape)
    return {vertex: truth}
