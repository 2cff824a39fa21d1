"""What a user installs: the dependencies, the extras and the archives."""

import ast
import importlib
import re
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
SOURCES = sorted(ROOT.glob("gamp_jax/**/*.py"))
# numba requires the one release of llvmlite that it was built for.
DISTRIBUTIONS = {"sklearn": "scikit-learn", "llvmlite": "numba", "lazy_loader": "lazy-loader"}


def names(requirements):
    return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}


def third_party_imports(source):
    modules = set()
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
    packages = {module.split(".")[0] for module in modules} - {"gamp_jax", *sys.stdlib_module_names}
    return {DISTRIBUTIONS.get(package, package) for package in packages}


def test_every_requirement_is_bounded_on_both_sides():
    for requirements in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()):
        assert [r for r in requirements if not re.search(r">=[\d.]+,<[\d.]+$", r)] == []


def test_the_source_imports_only_what_it_declares():
    for source in SOURCES:
        extra = PROJECT["optional-dependencies"].get(source.parent.name, [])
        assert third_party_imports(source) <= names(PROJECT["dependencies"] + extra), source


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "gamp_jax.sklearn", raising=False)
    with pytest.raises(ImportError, match=r"pip install .*\[sklearn\]"):
        importlib.import_module("gamp_jax.sklearn")


def test_the_archives_hold_the_package_its_type_marker_and_its_licence(tmp_path, monkeypatch):
    backend = pytest.importorskip("hatchling.build")
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / backend.build_wheel(str(tmp_path))) as archive:
        wheel = set(archive.namelist())
    with tarfile.open(tmp_path / backend.build_sdist(str(tmp_path))) as archive:
        sdist = {name.partition("/")[2] for name in archive.getnames()}
    package = {source.relative_to(ROOT).as_posix() for source in SOURCES}
    package |= {stub.relative_to(ROOT).as_posix() for stub in ROOT.glob("gamp_jax/**/*.pyi")}
    package |= {"gamp_jax/py.typed"}
    assert {name for name in wheel if ".dist-info/" not in name} == package
    assert any(name.endswith("/LICENSE") for name in wheel)
    assert sdist >= package | {"LICENSE", "CITATION.cff"}
    assert not any(name.endswith(".ipynb") for name in sdist)
