"""Checks that every model's `observe` shares."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from gamp_jax import checks
from gamp_jax.engine.ensembles import Independent
from gamp_jax.engine.transports.explicit import Link
from gamp_jax.engine.vertex import Vertex
from gamp_jax.factors.base import AbstractOutput
from gamp_jax.matrices.centred import CentredArray
from gamp_jax.matrices.design import DOUBTS, Design, design_of
from gamp_jax.matrices.matrix import AbstractMatrix, measure
from gamp_jax.matrices.operators import AbstractFast, Functions, Sparse
from gamp_jax.numerics import cast, contract, working_dtype


def observed_link(
    name: str, values: Any, ensemble: Independent, y: Any = None, allow_complex: bool = False
) -> tuple[Link, Design]:
    """A user's matrix, whose scale is measured and whose structure the ensemble states."""
    values = _as_operator(name, values, y)
    if _is_sparse(values):
        given = Sparse.of(name, values := values.tocsr())
    elif isinstance(values, CentredArray):
        given = values.on_device()
    else:
        is_operator = isinstance(values, AbstractMatrix)
        given = values = values if is_operator else checks.numeric_array(name, values)
    matrix, mean_square = measure(name, given, allow_complex)
    ensemble.check_shape(name, matrix.shape)
    design = design_of(values) if type(ensemble) is Independent else "unchecked"
    return measured_link(matrix, mean_square, ensemble), design


def _is_sparse(values: Any) -> bool:
    return hasattr(values, "tocsr")


def _as_operator(name: str, values: Any, y: Any) -> Any:
    """Operators of other libraries, and pairs of functions, as our own. Others are unchanged."""
    if hasattr(values, "in_structure"):  # From lineax.
        vector = values.in_structure()
        checks.shape(f"The input of {name.lower()}", vector, (None,))
        shape = values.out_size(), values.in_size()
        return Functions(Partial(type(values).mv, values), shape=shape, dtype=vector.dtype)
    if hasattr(values, "rmatvec"):  # From SciPy.
        dtype = np.result_type(values.dtype, np.float32)
        values = Functions(values.matvec, values.rmatvec, shape=values.shape, dtype=dtype)
    elif isinstance(values, tuple) and len(values) == 2 and all(map(callable, values)):
        if y is None:
            raise TypeError(f"{name} needs its shape: wrap it in gamp_jax.operators.Functions.")
        probe = np.ones(len(y), y.dtype)
        image = values[1](probe)
        dtype = np.result_type(y.dtype, np.complex64 if np.iscomplexobj(image) else np.float32)
        is_narrow = image.dtype.itemsize < np.dtype(dtype).itemsize
        values = Functions(
            *values, shape=(len(y), len(image)), dtype=image.dtype if is_narrow else dtype
        )
    elif isinstance(values, AbstractFast):
        values = cast(values, working_dtype(y))
    if isinstance(values, Functions) and values.functions[1] is not None:
        _check_adjoint(name, values)
    return values


def _check_adjoint(name: str, operator: Functions) -> None:
    rng = np.random.default_rng(0)
    x, y = (jnp.asarray(rng.standard_normal(n), operator.dtype) for n in operator.shape[::-1])
    image, back = operator.forward(x), operator.adjoint(y)
    if checks.is_traced((image, back)):
        return
    # With random vectors both products are about as large as the image's norm.
    if abs(complex(np.vdot(y, image)) - complex(np.vdot(back, x))) > 1e-3 * np.linalg.norm(image):
        raise ValueError(
            f"{name} has an adjoint that is not the transpose of its forward function."
        )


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
    return y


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
