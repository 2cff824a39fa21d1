"""Imports point down the table in docs/architecture.md, and a new prior needs only its export."""

import ast
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import gamp_jax as gj
from gamp_jax import channels, checks, models, priors
from gamp_jax.cli.expressions import Expression
from gamp_jax.models.catalogue import public_classes
from gamp_jax.ranges import Positive

ROOT = Path(__file__).parent.parent
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("gamp_jax/**/*.py"))
}


def imports(module):
    """The library's modules that `module` imports, within functions and for types too."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import."
            names = {f"{node.module}.{a.name}" for a in node.names if a.name != "__version__"}
            found |= {name if name in FILES else node.module for name in names}
    return found & FILES.keys()


def table_rows():
    """The row of each file and folder in the table, from 0 at the top."""
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    section = page.partition("## Layout")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`[^|]*)\|", section, re.MULTILINE)
    return {
        place: row
        for row, cell in enumerate(cells)
        for place in re.findall(r"`(\w+)(?:\.py|/)`", cell)
    }


IMPORTS, ROWS = {module: imports(module) for module in FILES}, table_rows()


def place_of(module):
    return module.removeprefix("gamp_jax.").partition(".")[0]


def reached(module):
    """All that `module` imports, directly or not."""
    found = list(IMPORTS[module])
    for each in found:
        found += IMPORTS[each].difference(found)
    return set(found)


def test_the_table_names_places_that_exist():
    assert {"cli", "models", "engine"} <= set(ROWS) <= {place_of(module) for module in FILES}


def test_imports_point_down_the_table():
    """A module that is not listed, such as an export, counts through what it imports."""
    upward = [
        f"{module} reaches {other}"
        for module in FILES
        for other in sorted(reached(module))
        if ROWS.get(place_of(other), np.inf) < ROWS.get(place_of(module), 0)
    ]
    assert not upward


def test_no_module_imports_itself_by_way_of_others():
    assert not [module for module in FILES if module in reached(module)]


def test_the_engine_knows_no_model_or_factor():
    engine = [module for module in FILES if place_of(module) == "engine"]
    known = {place_of(each) for module in engine for each in reached(module)}
    assert not known & {"models", "factors"}


class TwoPoints(priors.AbstractMixturePrior):
    gap: Positive

    def __init__(self, gap):
        self.gap = checks.positive("gap", gap)

    def components(self):
        return [priors.Component(0.5, sign * self.gap, 0.0) for sign in (-1, 1)]


@pytest.fixture
def exported(monkeypatch):
    monkeypatch.setattr(priors, "TwoPoints", TwoPoints, raising=False)
    monkeypatch.setattr(priors, "__all__", [*priors.__all__, "TwoPoints"])
    public_classes.cache_clear()
    yield
    public_classes.cache_clear()


@pytest.mark.quick
def test_an_exported_prior_is_read_saved_learned_and_tuned(exported, unoptimised, tmp_path):
    gj.save(tmp_path / "model", Expression("GLM(TwoPoints(1.4), Gaussian(0.1), 2.0)")())
    guess = gj.load(tmp_path / "model")
    assert type(guess.prior) is TwoPoints
    teacher = TwoPoints(1.0), channels.Gaussian(0.1), 2.0
    problem = models.GLM(*teacher).sample(jax.random.key(0), 200)
    learned = gj.learn(problem.with_model(guess), lambda model: model.prior)
    # 200 values, each seen through noise of deviation 0.22, place the gap to 0.016.
    np.testing.assert_allclose(learned.model.prior.gap, 1, atol=0.05)
    student = models.GLM(*teacher, denoiser=guess.prior)
    tuned = gj.tune(student, steps=2, iterations=100, samples=1024)
    np.testing.assert_allclose(tuned.model.denoiser.gap, 1, atol=0.05)
