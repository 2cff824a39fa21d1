"""An ensemble is the law of an edge's random matrix. Subclass `AbstractEnsemble` for a new one."""

from gamp_jax.engine.basis import Basis as Basis
from gamp_jax.engine.ensemble import AbstractEnsemble
from gamp_jax.engine.ensemble import EdgeState as EdgeState
from gamp_jax.engine.ensemble import MatrixRequest as MatrixRequest
from gamp_jax.engine.ensemble import Outgoing as Outgoing
from gamp_jax.ensembles.independent import AbstractIndependent
from gamp_jax.ensembles.laws import Correlated, Independent, Profile, band
from gamp_jax.operators.matrix import AbstractMatrix

# The other four names are the types of what an ensemble's methods receive. No model holds them.
__all__ = [
    "AbstractEnsemble",
    "AbstractIndependent",
    "AbstractMatrix",
    "Correlated",
    "Independent",
    "Profile",
    "band",
]
