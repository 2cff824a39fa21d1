"""Judge from a sample of its rows whether a user's matrix looks like one of independent entries.

For such a matrix, two rows have an inner product of about 1/√d of their norms. A mean, correlated,
repeated, uneven or empty columns, and any ill-conditioning, all make it larger.
"""

from typing import Any, Literal

import jax
import numpy as np

from gamp_jax._backend import is_transforming
from gamp_jax._utils import checks
from gamp_jax.operators.base import AbstractFast
from gamp_jax.operators.matrix import AbstractMatrix

Readable = Any
"""A `Readable` matrix has a `shape`, and rows that an array of indices can select.

It is an array, a `CentredArray`, an `AbstractMatrix`, or one of SciPy's untyped sparse matrices.
"""
Design = Literal[
    "independent", "unchecked", "scrambled", "transform", "small", "uneven", "dependent", "sparse"
]
"""A `Design` says what kind of matrix a user gave, as far as AMP's theory is concerned.

"scrambled" is a fast transform with random signs, and "unchecked" a matrix that a JAX transform
hid. `DOUBTS` explains the last five.
"""

SUITED: tuple[Design, ...] = ("independent", "unchecked")
"""Plain AMP is tried first on these designs."""
DOUBTS: dict[Design, str] = {
    "transform": "the matrix is a transform with no random signs",
    "small": "the matrix has fewer than 20 rows or columns",
    "uneven": "the rows of the matrix differ in size",
    "dependent": "the columns of the matrix are correlated, uncentred or of uneven size",
    "sparse": "a few entries make up each row or column of the matrix",
}
"""These phrases say why the theory of AMP does not hold for a design."""

LEAST_SIDE, _LEAST_TERMS = 20, 14
"""AMP's theory needs this many rows and columns, and this many large terms in each product."""
_SAMPLED_ROWS, _MOST_SAMPLED_ENTRIES = 128, 2**23
"""This many rows are sampled. Of a large matrix fewer are, down to 16, to bound the entries."""


def design_of(matrix: Readable) -> Design:
    """Return the `Design` of a matrix, judged from a sample of at most 128 of its rows."""
    if isinstance(matrix, AbstractFast):
        return "scrambled" if getattr(matrix, "is_scrambled", False) else "transform"
    rows, columns = matrix.shape
    if min(rows, columns) < LEAST_SIDE:
        return "small"
    count = min(
        rows,
        _SAMPLED_ROWS,
        max(
            _MOST_SAMPLED_ENTRIES
            // (max(rows, columns) if isinstance(matrix, AbstractMatrix) else columns),
            16,
        ),
    )
    # In pairs of neighbours, so that rows which follow each other in time show it.
    starts = np.random.default_rng(0).choice(rows // 2, count // 2, replace=False)
    if checks.is_traced(matrix) or (
        is_transforming() and isinstance(matrix, AbstractMatrix | jax.Array)
    ):
        return "unchecked"
    sample: Readable = matrix[(2 * starts[:, None] + np.arange(2)).ravel()]
    sample = sample.toarray() if hasattr(sample, "toarray") else np.asarray(sample)
    if not sample.any():
        return "dependent"
    sample = sample / np.abs(sample).max()
    squares, gram = np.abs(sample) ** 2, np.abs(sample @ sample.conj().T) ** 2
    norms, count = squares.sum(axis=1), len(sample)
    scales = np.outer(norms, norms)[np.triu_indices(count, 1)]
    products = gram[np.triu_indices(count, 1)][scales > 0] / scales[scales > 0] * columns
    # Heavy tails and sparsity spread the norms, as far as the entries' fourth moment says.
    excess = np.mean(squares**2) / np.mean(squares) ** 2 - 1

    def is_uneven(norms: np.ndarray, terms: int) -> bool:
        return norms.var() / norms.mean() ** 2 > 0.02 + 2.5 * excess / terms

    if len(products) < 2:
        return "uneven"
    allowed = 0.04 + 4 * min(products.std() / len(products) ** 0.5, 0.1)
    powers = squares.sum(axis=0)
    has_faint_column = np.mean(squares > 0) > 0.5 and powers.min() < np.median(powers) / 10 * min(
        count / 64, 1
    )
    if abs(products.mean() - 1) > allowed or is_uneven(powers, count) or has_faint_column:
        return "dependent"
    if is_uneven(norms, columns):
        return "uneven"
    # A product with so few large terms is not Gaussian. Gaussian entries have an excess of 2.
    return "sparse" if 3 * min(rows, columns) / (1 + excess) < _LEAST_TERMS else "independent"
