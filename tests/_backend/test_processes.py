"""Shared caches, full disks, forks, quotas and another XLA cost time or give an error at once."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from hypothesis import given, strategies

from gamp_jax._backend import compiling, devices, program_cache_on_disk, quotas
from gamp_jax._backend.cpu import bridge, ffi_layout, products
from gamp_jax._backend.cpu import kernel_cache as kernels
from gamp_jax._utils import files
from tests.disks import full_disk
from tests.helpers import sparse_recovery

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The kernels are for CPUs.")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


def negative(x):
    return -x


def third(x):
    return x / type(x)(3)


@pytest.fixture
def kernel_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def loads_third(kind):
    """Call the kernel as a new process would, and say whether it came from the disk."""
    kernel = kernels.jitted(third)
    assert kernel(kind(1)) == kind(1) / kind(3)
    return bool(kernel.stats.cache_hits)


@pytest.mark.quick
def test_two_first_runs_in_different_precisions_keep_their_own_kernels(kernel_folder, monkeypatch):
    replace = os.replace

    def after_a_rival(*paths):
        monkeypatch.setattr(os, "replace", replace)
        assert not loads_third(np.float64)
        replace(*paths)

    monkeypatch.setattr(os, "replace", after_a_rival)
    assert not loads_third(np.float32)
    assert [loads_third(np.float32), loads_third(np.float64)] == [True, True]
    first, second = kernel_folder.glob("*/*")
    first.write_bytes(second.read_bytes())
    assert sorted([loads_third(np.float32), loads_third(np.float64)]) == [False, True]


def test_a_kernel_that_cannot_be_stored_or_is_damaged_or_old_is_compiled(
    kernel_folder, monkeypatch
):
    with full_disk():
        assert not loads_third(np.float32)
    assert not list(kernel_folder.glob("*/*"))
    assert [loads_third(np.float32), loads_third(np.float32)] == [False, True]
    (path,) = kernel_folder.glob("*/*")
    path.write_bytes(path.read_bytes()[:-100])
    assert [loads_third(np.float32), loads_third(np.float32)] == [False, True]
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda p: read(p) + b"#" * (p.name == "bridge.py"))
    edited = files.source_digest.__wrapped__(Path(kernels.__file__).parent)
    monkeypatch.setattr(kernels, "_SOURCES", edited.encode())
    assert [loads_third(np.float32), loads_third(np.float32)] == [False, True]


@given(strategies.binary(max_size=50), strategies.integers(0, 1000), strategies.integers(1, 255))
def test_no_damage_to_a_cached_file_goes_unnoticed(tmp_path, contents, place, change):
    files.write_cached(path := tmp_path / "entry", b"origin", contents)
    assert files.read_cached(path, b"origin") == contents
    stored = bytearray(path.read_bytes())
    place %= len(stored)
    stored[place] ^= change
    for damaged in (stored, stored[:place]):
        path.write_bytes(damaged)
        assert files.read_cached(path, b"origin") is None


@on_cpu
def test_a_program_that_cannot_be_stored_or_is_under_another_name_is_compiled(tmp_path):
    def run(x):
        return program_cache_on_disk.DiskProgramCache(tmp_path).program(negative, {}, (x,))(x)

    enabled = jax.config.jax_enable_compilation_cache
    try:
        with full_disk():
            assert run(np.float32(2)) == -2
        assert not list(tmp_path.iterdir())
        run(np.float32(2)), run(np.int32(2))
        first, second = tmp_path.iterdir()
        first.write_bytes(second.read_bytes())
        assert (run(np.float32(2.5)), run(np.int32(3))) == (-2.5, -3)
    finally:
        jax.config.update("jax_enable_compilation_cache", enabled)


@pytest.mark.quick
def test_the_bridge_has_the_offsets_that_a_c_compiler_gives_the_header(tmp_path):
    assert ffi_layout.matches_jaxlib()
    if not (compiler := shutil.which("cc")):
        pytest.skip("There is no C compiler.")
    lines = [
        f'_Static_assert(offsetof(XLA_FFI_{field.replace(".", ", ", 1)}) == {8 * word}, "{field}");'
        for field, word in ffi_layout.PLACES.items()
    ]
    (source := tmp_path / "offsets.c").write_text("\n".join(lines))
    header = ffi_layout.header_path()
    subprocess.run([compiler, "-fsyntax-only", "-include", header, source], check=True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("XLA_FFI_API_MAJOR 0", "XLA_FFI_API_MAJOR 1"),
        ("XLA_FFI_API_MINOR ", "XLA_FFI_API_MINOR 2 // "),
        ("  XLA_FFI_Args args;", "  int64_t more;\n  XLA_FFI_Args args;"),
        ("  XLA_FFI_ArgType* types;", "  Unknown more;\n  XLA_FFI_ArgType* types;"),
        ("  int64_t rank;", ""),
        ("  _XLA_FFI_API_STRUCT_FIELD(XLA_FFI_Stream_Get);", ""),
        ("XLA_FFI_Extension_Metadata = 1", "XLA_FFI_Extension_Metadata = 2"),
    ],
)
def test_another_layout_turns_the_kernels_off(tmp_path, monkeypatch, old, new):
    (header := tmp_path / "c_api.h").write_text(
        ffi_layout.header_path().read_text().replace(old, new)
    )
    monkeypatch.setattr(ffi_layout, "header_path", lambda: header)
    monkeypatch.setattr(ffi_layout, "matches_jaxlib", ffi_layout.matches_jaxlib.__wrapped__)
    assert not compiling.has_kernels()


def greedy(frame, part, parts, first, second):
    return len(np.ones(2**50 * part + 1)) > 0


@on_cpu
@pytest.mark.quick
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_failed_allocation_and_an_unknown_kernel_are_errors(monkeypatch):
    x, matrix = jnp.ones(3), jnp.ones((2, 3))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="could not allocate"):
        np.asarray(bridge.call(greedy, 2, jax.ShapeDtypeStruct((3,), x.dtype), x, x))
    np.testing.assert_array_equal(products.leading_rows_times(matrix, x, 2, 1), [3, 3])
    monkeypatch.setattr(bridge, "_registered", lambda *_: 12345)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="has not loaded"):
        np.asarray(products.leading_rows_times(matrix, x, 2, 1))


FORKING = """
import multiprocessing, numpy as np, jax, gamp_jax as gj

def job(_):
    model = gj.models.GLM(gj.priors.Gaussian(), gj.channels.Gaussian(1.0))
    return float(model.observe(np.ones((600, 800), "f"), np.ones(600, "f")).y.sum())

for _ in range(2):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            print(pool.apply_async(job, [0]).get(100))
        except RuntimeError as error:
            print(error)
    jax.numpy.ones(3).block_until_ready()
"""


@on_cpu
@on_linux
def test_a_pool_forked_before_jax_starts_works_and_one_forked_after_names_the_remedy():
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = done.stdout.splitlines()
    assert float(before) == 600
    assert 'get_context("spawn")' in after


VERSION_1 = {
    "cgroup": "4:memory:/job/step\n3:cpu,cpuacct:/job/step\n2:cpuset:/\n0::/\n",
    "mountinfo": "1 0 0:1 / {top}/m rw - cgroup cgroup rw,memory\n"
    "2 0 0:2 / {top}/c rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n",
    "m/job/step/memory.limit_in_bytes": "9223372036854771712\n",
    "m/job/memory.limit_in_bytes": "200000000\n",
    "c/job/step/cpu.cfs_quota_us": "50000\n",
    "c/job/step/cpu.cfs_period_us": "100000\n",
    "c/cpu.cfs_quota_us": "-1\n",
    "c/cpu.cfs_period_us": "100000\n",
}
VERSION_2 = {
    "cgroup": "0::/job/step\n",
    "mountinfo": "1 0 0:1 / {top}/g rw - cgroup2 cgroup2 rw,nsdelegate\n",
    "g/job/step/memory.max": "max\n",
    "g/job/step/cpu.max": "max 100000\n",
    "g/job/memory.max": "200000000\n",
    "g/job/cpu.max": "50000 100000\n",
}
CONTAINER = VERSION_2 | {"mountinfo": "1 0 0:1 /job {top}/g/job rw - cgroup2 cgroup rw\n"}


@on_cpu
@pytest.mark.parametrize("tree", [VERSION_1, VERSION_2, CONTAINER])
def test_the_limits_of_a_cgroup_and_of_its_ancestors_hold(tmp_path, monkeypatch, key, tree):
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(top=tmp_path))
    monkeypatch.setattr(quotas, "_PROCESS", tmp_path)
    for name in ("cgroup_cores", "_cgroup_bytes"):
        monkeypatch.setattr(quotas, name, getattr(quotas, name).__wrapped__)
    assert (quotas.cgroup_cores(), devices.cores()) == (0.5, 1)
    with pytest.raises(MemoryError, match=r"needs about 0\.6 GB, and the device has 0\.2 GB"):
        sparse_recovery(alpha=0.5).sample(key, 10_000)


@on_linux
@pytest.mark.parametrize(("kind", "field"), [(resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)])
def test_ulimit_leaves_what_is_not_yet_mapped(monkeypatch, kind, field):
    used = int(Path("/proc/self/statm").read_text().split()[field]) * resource.getpagesize()
    limits = {kind: used + 500e6}
    monkeypatch.setattr(resource, "getrlimit", lambda k: (limits.get(k, resource.RLIM_INFINITY),))
    assert quotas.memory_bytes() == pytest.approx(500e6, rel=0.1)  # statm counts the stack too.
