"""The code blocks of each page run in order, as one program, and the reference is complete."""

import importlib
import re
import shlex
from pathlib import Path

import jax
import pytest
from typer.testing import CliRunner

import gamp_jax as gj
from gamp_jax.cli import app

ROOT = Path(__file__).parent.parent
TEXTS = {
    page.name: page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
BLOCK = re.compile(r"^```(.*?)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run_command(line):
    match shlex.split(line, comments=True):
        case ["gamp-jax", *arguments]:
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output
            print(result.output)
        case ["make", target]:  # It would build an environment, or run this suite again.
            assert f"{{ make {target}; }}" in (ROOT / ".ci/run").read_text(encoding="utf-8")
        case _:
            pytest.fail(f"Nothing runs this command: {line}")


@pytest.mark.parametrize("page", [page for page, text in TEXTS.items() if BLOCK.search(text)])
def test_the_examples_run_and_print_numbers(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for language, code in BLOCK.findall(TEXTS[page]):
            if language == "python":
                exec(compile(code, page, "exec"), namespace)
            elif language == "sh":
                for line in code.splitlines():
                    run_command(line)
            else:
                file = re.search(r'title="(.+)"', language)
                assert file, f"Nothing runs a block of {language!r}."
                Path(file[1]).write_text(code, encoding="utf-8")
    printed = capsys.readouterr().out
    assert re.search(r"\d", printed)
    assert not re.search(r"\b(nan|inf)\b", printed)


def test_no_block_escapes_by_being_indented():
    for page, text in TEXTS.items():
        assert not re.search(r"\n\n {4,}\S|^ +```", BLOCK.sub("", text), re.MULTILINE), page


def public_names():
    for name in dir(gj):
        if not name.startswith("_"):
            yield name
            yield from (f"{name}.{each}" for each in getattr(getattr(gj, name), "__all__", ()))
    yield from (f"sklearn.{each}" for each in importlib.import_module("gamp_jax.sklearn").__all__)


def test_the_reference_has_every_public_name():
    entries = dict(re.findall(r"^::: gamp_jax\.(\S+)\n((?: .*\n)*)", TEXTS["api.md"], re.MULTILINE))

    def is_shown_by_its_module(path):
        module, _, name = path.rpartition(".")
        filters = re.findall(r'"(.+?)"', entries.get(module, ""))
        return any(re.search(pattern, name) for pattern in filters)

    assert [n for n in public_names() if n not in entries and not is_shown_by_its_module(n)] == []


def test_the_catalogue_has_every_model_and_factor():
    catalogue = TEXTS["models.md"] + TEXTS["factors.md"] + TEXTS["extending.md"]
    for module in ("models", "ensembles", "priors", "channels", "penalties", "losses", "denoisers"):
        for name in getattr(gj, module).__all__:
            assert name.startswith("Abstract") or f"{name}(" in catalogue, name


def test_the_names_that_the_manual_mentions_exist():
    public = set(public_names())
    modules = "|".join({name.split(".")[0] for name in public if "." in name} - {"sklearn"})
    for page, text in TEXTS.items():
        mentioned = re.findall(rf"`(?:gj\.|(?=(?:{modules})\.(?!py`)\w))(\w+(?:\.[A-Z]\w+)?)", text)
        assert set(mentioned) <= public, page
