"""CPU kernels for work that XLA does slowly.

Write `cpu.name(...)` where a kernel is called, so that numba loads only if the kernel is needed.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
