"""What users stored with release 0.1.0 opens whole, and its half-finished sweeps resume."""

import inspect
import shutil
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import xarray as xr

import gamp_jax as gj
from gamp_jax.storage.catalogue import public_classes
from tests import stored

FOLDER = Path(stored.__file__).parent
STATEMENTS = stored.statements()


@pytest.mark.quick
@pytest.mark.parametrize("name", STATEMENTS)
def test_a_stored_model_is_the_model_that_its_statement_makes(name):
    expected = STATEMENTS[name]
    loaded = gj.load(FOLDER / "models" / f"{name}.npz", like=expected)
    assert jax.tree.structure(loaded) == jax.tree.structure(expected)
    for new, old in zip(*map(jax.tree.leaves, (loaded, expected)), strict=True):
        if eqx.is_array_like(old):
            np.testing.assert_allclose(new, old, rtol=1e-5, atol=1e-7)  # Networks are drawn.
        else:
            assert new == old


def test_every_class_of_the_release_is_stored():
    outlines = "".join(np.load(path)["outline"].item() for path in FOLDER.glob("models/*.npz"))
    concrete = [n for n, kind in public_classes().items() if not inspect.isabstract(kind)]
    assert sum(f'"module": "{name}"' in outlines for name in concrete) == 67


@pytest.mark.parametrize("name", stored.SWEEPS)
def test_a_half_finished_sweep_resumes_and_keeps_its_trials(name, tmp_path):
    path = shutil.copy(FOLDER / f"{name}.nc", tmp_path)
    before, finished = xr.load_dataset(path), xr.load_dataset(FOLDER / f"{name}_finished.nc")
    was_run = before.status != -1
    assert 0 < was_run.mean() < 1
    table = stored.SWEEPS[name](checkpoint=path)
    xr.testing.assert_equal(table.mse.where(was_run), before.mse.where(was_run))
    xr.testing.assert_allclose(table.mse, finished.mse, rtol=1e-3)
    gap = abs(table.theory_mse - finished.theory_mse)
    assert (gap <= 4 * finished.theory_mse_uncertainty).all()
    xr.testing.assert_equal(xr.load_dataset(path).mse, table.mse)
