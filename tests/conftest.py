import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

# Nearly all of the suite's time is compilation, which these flags halve.
_QUICK = (
    "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling,-fast-isel"
) + " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
os.environ.setdefault("XLA_FLAGS", _QUICK)

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The workers inherit it.

# Each worker keeps to one core, or their threads would spin while waiting for each other.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[int(worker[2:]) % len(cores)]})

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# Tracing makes millions of objects that last, and a traceback for each operation.
gc.set_threshold(200_000, 20, 20)
jax.config.update("jax_traceback_in_locations_limit", 0)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],  # Ours only change settings.
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """A process that keeps thousands of XLA kernels runs out of memory mappings."""
    yield
    jax.clear_caches()


@pytest.fixture
def unoptimised():
    """For small arrays: programs compile in under half the time, and run four times as long."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def optimised(unoptimised):
    """For the tests with large arrays, in a file that is otherwise `unoptimised`."""
    jax.config.update("jax_disable_most_optimizations", False)
