"""All that serves XLA, numba and caches.

The rest of the library uses only the names in `__init__.pyi`, which load on first use.

`compiling.compiled` is the way in. It finds a program through `tracing/`, and keeps it in
`program_cache`. The command also keeps programs in `program_cache_on_disk`. `identity_cache` keeps
what is computed from a matrix, and `cpu/` holds numba's kernels and their cache.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
