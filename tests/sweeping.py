"""One small sweep, and a sharded problem, for the tests that need processes of their own.

python -m tests.sweeping FILE [DEVICES [PORT RANK]]
"""

import sys

import jax
import numpy as np

import gamp_jax as gj
from tests.helpers import lasso_model, sparse_recovery

GRID = {"alpha": [0.3, 0.55, 0.8], "rho": [0.1, 0.2]}


def build(alpha, rho):
    return sparse_recovery(rho, alpha)


def small_sweep(grid=GRID, seed=0, **options):
    options = {"size": 300, "trials": 7, "steps": 5, "theory": None} | options
    return gj.sweep(build, grid, jax.random.key(seed), **options)


def large_problems(shard):
    """101 rows do not split evenly."""
    rng = np.random.default_rng(0)
    matrix, y = rng.standard_normal((101, 150), np.float32), rng.standard_normal(101, np.float32)
    solution = gj.solve(lasso_model(5.0).observe(gj.shard(matrix) if shard else matrix, y))
    runs = gj.simulate(sparse_recovery(), jax.random.key(0), size=1002, steps=4, shard=shard)
    return {"estimate": np.asarray(solution.estimate), "mse": np.asarray(runs.metrics["mse"])}


if __name__ == "__main__":
    path, *numbers = sys.argv[1:]
    if not numbers:
        from gamp_jax.sweeps import plan

        plan._LONGEST_BATCH = 1  # Many writes, for a kill to fall among.
        small_sweep(checkpoint=path)
        sys.exit()
    devices, *cluster = map(int, numbers)
    jax.config.update("jax_num_cpu_devices", devices)
    if cluster:
        address = f"127.0.0.1:{cluster[0]}"
        jax.distributed.initialize(
            address,
            2,
            cluster[1],
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    assert jax.device_count() == 4
    small_sweep(checkpoint=path)
    found = large_problems(shard=True)
    if jax.process_index() == 0:
        np.savez(f"{path}.npz", **found)
