"""The tests set no compiler flag and pin no core, so they run the machine code that users run."""

import gc
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# Tracing makes millions of objects that last, and a traceback for each operation.
gc.set_threshold(1_000_000, 20, 20)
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


@pytest.fixture(autouse=True)
def _forget_compiled_programs():
    """Clear JAX's caches before their kernels use up the 65,530 mappings that Linux allows."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
