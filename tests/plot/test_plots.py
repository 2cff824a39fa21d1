"""Figures show the right numbers, and failures too."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from matplotlib import rc_context
from matplotlib.figure import Figure

import gamp_jax as gj
from gamp_jax import ensembles, models, priors
from tests.helpers import sparse_recovery


@pytest.fixture
def ax():
    return Figure().subplots()


def line(ax, label):
    return next(line for line in ax.lines if label in line.get_label()).get_xydata()


@pytest.fixture
def table():
    """Trials succeed where alpha > rho, and one has diverged."""
    alpha, rho = (
        xr.DataArray(x, {name: x})
        for name, x in (("alpha", np.linspace(0.1, 1, 10)), ("rho", np.array([0.25, 0.55, 0.85])))
    )
    theory = xr.where(alpha > rho, 1e-6, 1.0)
    mse = (theory * xr.DataArray([0.5, 1, 1.5], dims="trial")).copy()
    mse[9, 0, 1] = np.nan
    return xr.Dataset({"mse": mse, "status": 2 * mse.isnull(), "theory_mse": theory})


def test_a_phase_diagram(ax, table):
    table = table.isel(rho=[2, 0, 1])
    gj.plot.phase_diagram(table, success=1e-3, thresholds={"exact": table["rho"]}, ax=ax)
    shares, contour = ax.collections
    np.testing.assert_allclose(shares.get_array()[0], [0, 0, 1, 1, 1, 1, 1, 1, 1, 2 / 3])
    for place, rho in line(ax, "exact"):
        assert np.linalg.norm(contour.get_paths()[0].vertices - [place, rho], axis=1).min() < 1e-6
    np.testing.assert_array_equal(line(ax, "1 diverged"), [[1, 0.25]])


def test_a_learning_curve(ax, table):
    gj.plot.learning_curve(table.sel(rho=0.25), ax=ax)
    np.testing.assert_allclose(ax.containers[0][0].get_ydata().astype(float), [1, 1] + [1e-6] * 8)
    assert line(ax, "1 diverged")[0, 0] == 1
    assert ax.get_yscale() == "log"


def test_a_trajectory_shows_a_trial_that_diverged(ax):
    errors = jnp.array([[1, 0.5, 0.25], [1, 0.7, 0.45], [1, 9, np.nan]])
    status = gj.Status.where(jnp.isnan(errors[:, 2]).any(), gj.Status.diverged, gj.Status.converged)
    status = jax.vmap(lambda bad: gj.Status.where(bad, status, gj.Status.converged))(
        jnp.isnan(errors[:, 2])
    )
    gj.plot.trajectory(
        gj.Simulation({"mse": errors}, (), None, None, None, status, jnp.full(3, 3)), ax=ax
    )
    np.testing.assert_allclose(line(ax, "2 trials")[:, 1], [1, 0.6, 0.35], rtol=1e-6)
    np.testing.assert_array_equal(line(ax, "1 diverged"), [[2, 9]])


@pytest.mark.parametrize(
    "model", [sparse_recovery(0.4, 0.55, 1e-3), models.Spiked(priors.Rademacher(), 2.0)]
)
def test_amp_ends_at_the_last_minimum_of_the_landscape(ax, model):
    errors, energies = line(gj.plot.free_energy(model, ax=ax), "free energy").T
    minima = np.flatnonzero((energies[1:-1] < energies[:-2]) & (energies[1:-1] <= energies[2:]))
    np.testing.assert_allclose(errors[minima[-1] + 1], line(ax, "AMP")[0, 0], rtol=0.03)


def test_fixed_points_choose_their_scale_whatever_the_axes_held_before(ax):
    ax.axhline(0)
    gj.plot.fixed_points(lambda snr: models.Spiked(priors.Rademacher(), snr), [2.0, 10.0], ax=ax)
    np.testing.assert_allclose(line(ax, "AMP")[0], [2, 0.3815525], rtol=1e-4)
    assert ax.get_yscale() == "log"


def test_a_wave_moves_in_from_both_ends(ax):
    gj.plot.wave(sparse_recovery(0.2, 0.36, 1e-6, ensemble=ensembles.band(12, 3)), 60, ax=ax)
    solved = np.array([each.get_ydata() < 1e-3 for each in ax.lines])
    assert list(solved.sum(axis=1)) == sorted(solved.sum(axis=1))
    assert any(row[0] and row[-1] and not row[6] for row in solved)


def test_fields_have_the_predicted_quantiles(ax, key):
    gj.plot.quantiles(sparse_recovery().sample(key, 3000), 3, ax=ax)
    normal, measured = line(ax, "output → signal").T
    # A quantile within two deviations, of 3000 values, has a standard error below 0.05.
    np.testing.assert_allclose(measured[abs(normal) < 2], normal[abs(normal) < 2], atol=0.2)


def test_a_graph_has_its_vertices_and_matrices(ax):
    gj.plot.graph(models.Spiked(priors.Gaussian(), 2.0, alpha=1.5), ax=ax)
    assert [text.get_text() for text in ax.texts] == [
        "spiked",
        "spike",
        "1 × size",
        "left",
        "1.5 × size",
    ]
    assert len(ax.lines) == 1


def test_names_with_dollar_signs_are_drawn_as_they_are(table):
    plans, axis, metric = ["$5_$10", "$a$", "free"], "_$p^$", "$c^$"
    table = table.assign_coords(rho=plans).rename(rho=axis, mse=metric)
    figure = Figure()
    first, second, third = figure.subplots(3)
    gj.plot.learning_curve(table, metric, ax=first)
    gj.plot.learning_curve(table.isel(alpha=0), metric, ax=second)
    gj.plot.phase_diagram(table, metric, success=0.1, thresholds={"$t_$": 0.5}, ax=third)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(drawn := io.StringIO(), format="svg")
    for text in (*plans, axis, metric, f"{axis} = $a$", "$t_$", f"with {metric} below 0.1"):
        assert f"{text}</text>" in drawn.getvalue()
