from .coordinate_descent import newton as newton
from .coordinate_descent import solve_columns as solve_columns
from .coordinate_descent import sweep as sweep
from .gathering import columns_of as columns_of
from .gibbs import sweep_posterior as sweep_posterior
from .int8 import rounded_columns as rounded_columns
from .products import times as times
from .products import transpose_times as transpose_times
