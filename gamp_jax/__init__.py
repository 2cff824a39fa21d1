"""Approximate Message Passing on any graph: solved, simulated and predicted from one statement."""

import lazy_loader

# This import must see a fork that comes before the library's first use.
from gamp_jax._backend import forks as _forks  # noqa: F401

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that `gamp-jax --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
