"""CPU kernels in numba, for work that XLA does slowly. Its modules load numba, so import late."""
