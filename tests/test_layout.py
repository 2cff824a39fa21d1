"""Imports point down the table in docs/architecture.md, and new priors and models stand alone."""

import ast
import re
from pathlib import Path
from typing import ClassVar

import jax
import numpy as np
import pytest

import gamp_jax as gj
from gamp_jax import channels, models, priors
from gamp_jax._utils import checks
from gamp_jax.cli.expressions import Expression
from gamp_jax.engine.network import Message, Network, RandomMatrix, TeacherStep
from gamp_jax.models.base import AbstractModel
from gamp_jax.models.metrics import estimate_metrics
from gamp_jax.models.readouts import Readout
from gamp_jax.models.vertices import Output, Source
from gamp_jax.ranges import Positive
from gamp_jax.storage.catalogue import public_classes
from tests.helpers import assert_follows, distance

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


def interface(package):
    """The names in a package's stub."""
    stub = ast.parse(FILES[package].with_suffix(".pyi").read_text(encoding="utf-8"))
    return {alias.asname for line in stub.body for alias in line.names}


def names_used(module):
    """The dotted names that `module` imports, and the attributes that it reads from those."""
    nodes, found, bound = list(ast.walk(ast.parse(FILES[module].read_bytes()))), set(), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found |= {prefix + alias.name for alias in node.names}
            bound |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in bound:
            found.add(f"{bound[node.value.id]}.{node.attr}")
    return found


def test_the_backend_is_met_only_through_its_interface():
    backend = "gamp_jax._backend"
    allowed = {backend} | {
        f"{package}.{name}"
        for package in (backend, f"{backend}.cpu")
        for name in interface(package)
    }

    def is_private(name):
        if name.partition(".")[0] in ("numba", "llvmlite"):
            return True
        if not name.startswith(backend) or name in allowed:
            return False
        owner, _, member = name.rpartition(".")  # It may be a member of what the interface names.
        return owner not in allowed - {backend, f"{backend}.cpu"} or member.startswith("_")

    outside = [module for module in FILES if place_of(module) != "_backend"]
    assert not [(m, name) for m in outside for name in sorted(names_used(m)) if is_private(name)]


def test_the_top_level_holds_only_packages_and_what_users_import():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    documented = set(re.findall(r"^::: gamp_jax\.(\w+)", reference, re.MULTILINE))
    modules = {path.stem for path in ROOT.glob("gamp_jax/*.py")}
    assert modules - documented == {"__init__", "__main__"}
    assert all(path.with_name("__init__.py").exists() for path in FILES.values())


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
def test_an_exported_prior_is_read_saved_learned_and_tuned(exported, tmp_path):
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


class TwoSensors(Source):
    """A signal that hears from `child` and from one more output."""

    def rules(self):
        return {(self.name, to): gj.Rule(self.estimate, True, "smooth") for to in ("near", "far")}

    def tilt(self, at):
        return sum(at.x.values()), -sum(at.onsager.values())


class Fusion(AbstractModel):
    """A star, which no built-in model is: one signal, two matrices, and a channel for each."""

    prior: priors.AbstractPrior
    sensors: dict
    alphas: dict
    signal: ClassVar = "signal"
    is_bayes_optimal: ClassVar = True

    def sizes(self):
        return {"signal": 1.0} | self.alphas

    def ratios(self):
        return list(self.alphas.values())

    def network(self):
        edges, rules = tuple(("signal", name) for name in self.sensors), self._source().rules()
        teacher = [TeacherStep(self.prior, "signal")]
        for name, channel in self.sensors.items():
            rules |= Output(name, "signal", channel).rules()
            teacher.append(TeacherStep(channel, name, "signal", observed=True))
        return Network(
            rules=rules,
            matrices=dict.fromkeys(edges, RandomMatrix(ensemble=gj.ensembles.Independent())),
            phases=(edges, tuple(edge[::-1] for edge in edges)),
            first_messages=dict.fromkeys(edges, Message(*self.prior.moments())),
            teacher=tuple(teacher),
            estimates=edges[:1],
        )

    def metrics(self, view):
        return estimate_metrics(view["signal"], view["signal"].message["near"]), ()

    def readout(self, view):
        return Readout(*self._source().posterior(view["signal"]))

    def _source(self):
        return TwoSensors("signal", "near", self.prior)


def test_a_new_model_is_solved_simulated_and_predicted_with_no_change_elsewhere(key):
    noises, alphas = {"far": 1.0, "near": 0.1}, {"far": 1.5, "near": 0.5}
    model = Fusion(priors.Gaussian(), {n: channels.Gaussian(v) for n, v in noises.items()}, alphas)
    errors = [1.0]
    for _ in range(30):
        errors.append(1 / (1 + sum(alphas[n] / (noises[n] + errors[-1]) for n in noises)))
    theory = gj.state_evolution(model, steps=6, samples=2**15)
    np.testing.assert_allclose(theory.metrics["mse"], errors[1:7], rtol=0.01)
    np.testing.assert_allclose(
        gj.fixed_point(model, samples=2**13).metrics["mse"], errors[-1], rtol=0.01
    )
    with pytest.raises(ValueError, match="graph is a chain"):
        gj.mutual_information(model)
    assert_follows(gj.simulate(model, key, size=4000, trials=12, steps=6), theory)
    problem = model.sample(key, 200)
    matrix, y = (
        np.concatenate([np.asarray(part(n)) / noises[n] ** 0.5 for n in noises])
        for part in (lambda n: problem.matrices["signal", n], problem.instance.data.get)
    )
    expected = np.linalg.solve(matrix.T @ matrix + np.eye(200), y @ matrix)
    assert distance(gj.solve(problem).estimate, expected) < 1e-4
