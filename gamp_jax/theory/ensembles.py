"""This module decides for which ensembles the formulas of quadrature hold.

Quadrature never asks an ensemble for its products. It assumes Onsager's correction and Gaussian
fields, so any ensemble that may differ from that is left to state evolution on samples.
"""

from gamp_jax._backend import holds_users_code, is_users
from gamp_jax.engine.ensemble import AbstractEnsemble
from gamp_jax.engine.network import Network

_ITERATION = ("structure", "corrected_message", "onsager_term", "limit_product")
"""An ensemble changes state evolution by overriding one of these methods."""


def is_plain_iid(ensemble: AbstractEnsemble) -> bool:
    """Return whether the ensemble declares iid entries, and no user's method alters its theory."""
    methods = (getattr(type(ensemble), name, None) for name in _ITERATION)
    return ensemble.is_iid and not any(map(is_users, methods))


def has_block_variances(ensemble: AbstractEnsemble) -> bool:
    """Return whether the ensemble's entries are known to be independent, and alike within blocks.

    A user's ensemble counts only if it `is_plain_iid`, since it may have inherited the
    `block_variances` of a law that it changes.
    """
    if holds_users_code(ensemble):
        return is_plain_iid(ensemble)
    return ensemble.block_variances() is not None


def ensemble_obstacle(network: Network) -> str:
    """Return a sentence that names an ensemble which rules out quadrature, or "" if none does.

    The sentence begins with a space, so that it can end an error message.
    """
    for matrix in network.matrices.values():
        if not has_block_variances(matrix.ensemble):
            name = type(matrix.ensemble).__name__
            return f" The ensemble {name} is not known to have independent entries."
    return ""
