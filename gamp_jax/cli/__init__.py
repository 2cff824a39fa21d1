"""The `gamp-jax` command. Commands import JAX themselves, so that `--help` is quick."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from gamp_jax.cli.failures import reporting

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


_FIGURES, _ESTIMATES = (".png", ".pdf", ".svg"), (".csv", ".npy", ".npz", ".mat")
_EXAMPLE = "'GLM(GaussBernoulli(0.1), Gaussian(1e-4), alpha=0.5)'"

Model = Annotated[str, typer.Argument(help=f"As in Python, such as {_EXAMPLE}.")]
Steps = Annotated[int, typer.Option(min=1, help="The most steps to take.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and no table.")]
Plot = Annotated[
    Path | None, typer.Option(dir_okay=False, help="Save a figure (.png, .pdf or .svg).")
]


@app.callback()
def main() -> None:
    """Approximate Message Passing: solved, simulated and predicted from one statement.

    Exit codes: 0 success, 1 out of memory or a failed write, 2 bad input, 3 no trustworthy answer.
    """


@app.command()
def solve(
    context: typer.Context,
    matrix: Annotated[
        str, typer.Argument(help="A .npy, .npz, .mat or CSV file. FILE:NAME picks a part.")
    ],
    y: Annotated[
        str | None, typer.Argument(help="The measurements, unless the first file holds them.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="Such as 'GLM(denoiser=L1(0.1), loss=Square())'. By default a sparse prior and "
            "the noise are learned from the data."
        ),
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="The column, or array, that holds the measurements.")
    ] = None,
    method: Annotated[
        Literal["auto", "amp", "descent", "vamp", "admm", "ep"], typer.Option(help="With --model.")
    ] = "auto",
    decimal: Annotated[
        Literal[".", ","] | None, typer.Option(help="A CSV's decimal mark, if it is ambiguous.")
    ] = None,
    header: Annotated[
        bool | None, typer.Option(help="Whether a CSV's first row of numbers holds names.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="A CSV's encoding if it is not UTF-8, such as cp1252.")
    ] = None,
    intercept: Annotated[
        bool | None,
        typer.Option(help="Whether to fit an intercept. By default, to a table with a header."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Save the estimate (.csv, .npy, .npz or .mat)."),
    ] = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Estimate x from a matrix A and measurements y."""
    if model is None and method != "auto":
        raise typer.BadParameter("needs --model.", param_hint="--method")
    with reporting(context.obj):
        from gamp_jax.cli import jobs
        from gamp_jax.cli.reading import split_source

        stated = None if model is None else jobs.Expression(model)
        sources = [*filter(None, (matrix, y)), *(stated.files if stated else [])]
        inputs = [split_source(source)[0] for source in sources]
        _check_output("--output", output, _ESTIMATES, inputs)
        _check_output("--plot", plot, _FIGURES, inputs)
        text = {"decimal": decimal, "header": header, "encoding": encoding}
        data = matrix, y, target
        _finish(jobs.solve(data, text, stated, method, intercept, output, plot, as_json))


@app.command()
def predict(
    context: typer.Context,
    model: Model,
    steps: Steps = 30,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Predict each step at infinite size, by state evolution."""
    _check_output("--plot", plot, _FIGURES)
    with reporting(context.obj):
        from gamp_jax.cli import jobs

        _finish(jobs.predict(jobs.Expression(model), steps, plot, as_json))


@app.command()
def simulate(
    context: typer.Context,
    model: Model,
    size: Annotated[int | None, typer.Option(min=1, help="The number of unknowns.")] = None,
    trials: Annotated[int, typer.Option(min=1)] = 8,
    steps: Steps = 30,
    seed: Seed = 0,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Run AMP on random problems, and show the mean of each metric with its standard error."""
    _check_output("--plot", plot, _FIGURES)
    with reporting(context.obj):
        from gamp_jax.cli import jobs

        stated = jobs.Expression(model)
        size = size or (None if stated().lengths() else 2000)
        _finish(jobs.simulate(stated, seed, plot, as_json, size=size, trials=trials, steps=steps))


@app.command()
def threshold(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(help="With one variable, as in 'GLM(Rademacher(), Sign(), alpha=x)'.")
    ],
    between: Annotated[tuple[float, float], typer.Option(help="The range to search.")],
    kind: Literal[
        "algorithmic", "information", "spinodal", "weak", "donoho_tanner"
    ] = "algorithmic",
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Find the value at which a model changes phase."""
    _check_output("--plot", plot, _FIGURES)
    with reporting(context.obj):
        from gamp_jax.cli import jobs

        _finish(jobs.threshold(jobs.Expression(model), between, kind, plot, as_json))


@app.command()
def sweep(
    experiment: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A TOML file.")],
    output: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="By default the experiment's name, ending in .nc."),
    ] = None,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Join the other tasks of a SLURM or MPI job.")
    ] = False,
) -> None:
    """Run trials and theory over a grid. Run it again to resume, or to add trials."""
    output = output or experiment.with_suffix(".nc")
    _check_output("--output", output, (".nc",), [experiment])
    with reporting():
        import jax

        if distributed:
            jax.distributed.initialize()
        from gamp_jax.cli import experiments

        experiments.sweep(experiment, output)


@app.command()
def plot(
    results: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="From sweep.")],
    output: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="By default the results' name, ending in .png."),
    ] = None,
    metric: Annotated[str | None, typer.Option(help="By default the error.")] = None,
    success: Annotated[
        float | None, typer.Option(help="Show the share of trials whose error is below this.")
    ] = None,
    at: Annotated[
        list[str] | None, typer.Option(help="Fix an axis at its nearest value, as in rho=0.1.")
    ] = None,
    kind: Literal["auto", "phase", "curve"] = "auto",
) -> None:
    """Draw a sweep, finished or not, as a phase diagram or as curves."""
    output = output or results.with_suffix(".png")
    _check_output("--output", output, _FIGURES, [results])
    with reporting():
        from gamp_jax.cli import experiments

        experiments.plot(results, output, metric, success, at or [], kind)


@app.command()
def demo(
    output: Annotated[
        Path, typer.Option(dir_okay=False, help="Where to save the figure (.png, .pdf or .svg).")
    ] = Path("demo.png"),
    size: Annotated[int, typer.Option(min=1000, help="Unknowns in the sparse recovery.")] = 10**6,
    side: Annotated[int, typer.Option(min=32, max=192, help="The photograph's side.")] = 128,
) -> None:
    """Recover a sparse signal beside its prediction, then recover a photograph."""
    _check_output("--output", output, _FIGURES)
    with reporting():
        from gamp_jax.cli.demonstration import run

        run(output, size, side)


@app.command()
def train(
    images: Annotated[
        list[Path], typer.Argument(exists=True, dir_okay=False, help="Photographs to learn from.")
    ],
    output: Annotated[Path, typer.Option(dir_okay=False, help="Where to save the denoiser.")],
    iterations: Annotated[int, typer.Option(min=1, help="Of the optimiser.")] = 5000,
    seed: Seed = 0,
) -> None:
    """Train a convolutional denoiser for grey images, which gj.load reads back."""
    _check_output("--output", output, (".npz",), images)
    with reporting():
        import jax

        import gamp_jax as gj
        from gamp_jax.cli.photograph import read_grey
        from gamp_jax.cli.reports import destination

        key, greys = jax.random.key(seed), [read_grey(image) for image in images]
        start = gj.denoisers.Convolutional(key)
        tuned = gj.tune_on_images(start, greys, iterations=iterations, key=key)
        if tuned.status == "not finite" and len(tuned.history) <= 2:
            raise ArithmeticError(f"{tuned.message} Nothing was learned, and nothing is saved.")
        output = destination(output, is_finished := tuned.status == "finished")
        gj.save(output, tuned.model)
        typer.echo(f"{tuned.message} Saved the denoiser as {output}.")
        _finish(is_finished)


def _check_output(
    option: str, path: Path | None, suffixes: Sequence[str], inputs: Sequence[Path] = ()
) -> None:
    """Before any work."""
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        raise typer.BadParameter(f"must end in {' or '.join(suffixes)}.", param_hint=option)
    if not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}.", param_hint=option)
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise typer.BadParameter("is an input, and would be overwritten.", param_hint=option)


def _finish(succeeded: bool) -> None:
    raise typer.Exit(0 if succeeded else 3)
