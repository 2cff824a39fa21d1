"""All that serves XLA, numba and caches.

The rest of the library uses only the names in `__init__.pyi`, which load on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
