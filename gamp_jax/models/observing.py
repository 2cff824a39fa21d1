"""These functions check a user's matrices and data, for every model's `observe`."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Array, ArrayLike

from gamp_jax._utils import checks
from gamp_jax._utils.numerics import cast, contract
from gamp_jax.engine.ensemble import AbstractEnsemble
from gamp_jax.engine.vertex import Vertex
from gamp_jax.factors.base import AbstractOutput
from gamp_jax.operators.design import DOUBTS, Design, design_of
from gamp_jax.operators.matrix import AbstractMatrix
from gamp_jax.operators.measuring import measure, readable
from gamp_jax.transports.stored import EdgeMatrix


def observed_edge_matrix(
    name: str,
    values: object,
    ensemble: AbstractEnsemble,
    y: Array | None = None,
    allow_complex: bool = False,
) -> tuple[EdgeMatrix, Design]:
    """Return a user's matrix with its measured scale, and how well its design suits AMP.

    Errors call the matrix `name`. `ensemble` states its structure, and the design is examined only
    if that has independent entries. The observations `y` give their shape to a matrix that is a
    pair of functions.
    """
    values = readable(name, values, y)
    matrix, mean_square = measure(name, values, allow_complex)
    ensemble.check_shape(name, matrix.shape)
    design = design_of(values) if ensemble.is_iid else "unchecked"
    return measured_edge_matrix(matrix, mean_square, ensemble), design


def measured_edge_matrix(
    matrix: AbstractMatrix, mean_square: Array, ensemble: AbstractEnsemble
) -> EdgeMatrix:
    """Return `matrix` with the variance of its entries, once the ensemble's structure is undone.

    `mean_square` is the mean of its squared entries.
    """
    if (structure := cast(ensemble, mean_square.dtype).structure(None)) is not None:
        mean_square /= contract(structure.source.levels(), structure.target.levels())
    return EdgeMatrix(matrix, mean_square)


def observations(output: AbstractOutput, y: ArrayLike, edge_matrix: EdgeMatrix) -> Array:
    """Return a user's `y` as `output` encodes it, checked against the matrix's shape and scale."""
    y, (rows, columns) = output.encode(y), edge_matrix.matrix.shape
    checks.shape(f"For a {rows}×{columns} matrix, y", y, (rows,) if y.ndim < 2 else (rows, None))
    checks.count("The number of observations", y.size)
    if (
        not checks.is_traced((y, edge_matrix))
        and (size := float(np.abs(np.nan_to_num(y)).max())) > 0
    ):
        checks.scale("y", size, edge_matrix.variance.dtype)
        if (norm := (float(edge_matrix.variance) * columns) ** 0.5) > 0:
            checks.scale("y divided by the matrix", size / norm, edge_matrix.variance.dtype)
    return checks.owned(y)


def known_truth(
    vertex: Vertex, truth: ArrayLike | None, shape: tuple[int, ...], allow_complex: bool = False
) -> dict[Vertex, Array]:
    """Return `{vertex: truth}` once `truth` is finite and of this shape, or {} if it is None."""
    if truth is None:
        return {}
    truth = checks.finite("truth", truth, allow_complex)
    checks.shape("truth", truth, shape)
    return {vertex: truth}


def worst(designs: Iterable[Design]) -> Design:
    """Return the design that suits AMP least: a doubtful one, or else one that is unchecked."""
    return min(designs, key=lambda design: (design not in DOUBTS, design == "independent"))
