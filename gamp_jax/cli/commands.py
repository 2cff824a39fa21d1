"""Each command of `gamp-jax` declares its options here, and its docstring is its help.

A command imports the module that does its work only when it runs, so that `--help` loads no JAX.
"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from gamp_jax.cli.failures import reporting_failures
from gamp_jax.cli.options import (
    ESTIMATE_SUFFIXES,
    FIGURE_SUFFIXES,
    Json,
    Method,
    Model,
    Plot,
    Seed,
    Steps,
    check_output,
)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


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
            help="The model, such as 'GLM(denoiser=L1(0.1), loss=Square())'. By default a sparse "
            "prior and the noise are learned from the data."
        ),
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="The column, or array, that holds the measurements.")
    ] = None,
    method: Annotated[
        Method, typer.Option(help="The algorithm to run. It needs --model.")
    ] = "auto",
    decimal: Annotated[
        Literal[".", ","] | None, typer.Option(help="A CSV's decimal mark, if it is ambiguous.")
    ] = None,
    header: Annotated[
        bool | None, typer.Option(help="Read a CSV's first row of numbers as names.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="A CSV's encoding if it is not UTF-8, such as cp1252.")
    ] = None,
    intercept: Annotated[
        bool | None,
        typer.Option(help="Fit an intercept. By default only a table with a header gets one."),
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
    with reporting_failures(context.obj):
        from gamp_jax.cli import solving
        from gamp_jax.cli.data_files import split_source
        from gamp_jax.cli.expressions import Expression
        from gamp_jax.cli.tables import TextFormat

        stated = None if model is None else Expression(model)
        sources = [*filter(None, (matrix, y)), *(stated.files if stated else [])]
        inputs = [split_source(source)[0] for source in sources]
        check_output("--output", output, ESTIMATE_SUFFIXES, inputs)
        check_output("--plot", plot, FIGURE_SUFFIXES, inputs)
        text = TextFormat(decimal=decimal, header=header, encoding=encoding)
        data = matrix, y, target
        _exit(solving.solve(data, text, stated, method, intercept, output, plot, as_json))


@app.command()
def predict(
    context: typer.Context,
    model: Model,
    steps: Steps = 30,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Predict each step at infinite size, by state evolution."""
    check_output("--plot", plot, FIGURE_SUFFIXES)
    with reporting_failures(context.obj):
        from gamp_jax.cli import predicting
        from gamp_jax.cli.expressions import Expression

        _exit(predicting.predict(Expression(model), steps, plot, as_json))


@app.command()
def simulate(
    context: typer.Context,
    model: Model,
    size: Annotated[int | None, typer.Option(min=1, help="The number of unknowns.")] = None,
    trials: Annotated[int, typer.Option(min=1, help="The number of random problems.")] = 8,
    steps: Steps = 30,
    seed: Seed = 0,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Run AMP on random problems, and show the mean of each metric with its standard error."""
    check_output("--plot", plot, FIGURE_SUFFIXES)
    with reporting_failures(context.obj):
        from gamp_jax.cli import predicting
        from gamp_jax.cli.expressions import Expression

        _exit(predicting.simulate(Expression(model), size, trials, steps, seed, plot, as_json))


@app.command()
def threshold(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Argument(
            help="A model with one variable, as in 'GLM(Rademacher(), Sign(), alpha=x)'."
        ),
    ],
    between: Annotated[tuple[float, float], typer.Option(help="The range to search.")],
    kind: Annotated[
        Literal["algorithmic", "information", "spinodal", "weak", "donoho_tanner"],
        typer.Option(help="The transition to find, as in gj.threshold."),
    ] = "algorithmic",
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Find the value at which a model changes phase."""
    check_output("--plot", plot, FIGURE_SUFFIXES)
    with reporting_failures(context.obj):
        from gamp_jax.cli import predicting
        from gamp_jax.cli.expressions import Expression

        _exit(predicting.threshold(Expression(model), between, kind, plot, as_json))


@app.command()
def sweep(
    experiment: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A TOML file.")],
    output: Annotated[
        Path | None,
        typer.Option(
            dir_okay=False, help="Where to save the results. By default EXPERIMENT with .nc."
        ),
    ] = None,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Join the other tasks of a SLURM or MPI job.")
    ] = False,
) -> None:
    """Run trials and theory over a grid. Run it again to resume, or to add trials."""
    output = output or experiment.with_suffix(".nc")
    check_output("--output", output, (".nc",), [experiment])
    with reporting_failures():
        import jax

        if distributed:
            jax.distributed.initialize()
        from gamp_jax.cli import experiments

        experiments.sweep(experiment, output)


@app.command()
def plot(
    results: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="A file that sweep wrote.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            dir_okay=False, help="Where to save the figure. By default RESULTS with .png."
        ),
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="The metric to draw, by default the error.")
    ] = None,
    success: Annotated[
        float | None, typer.Option(help="Show the share of trials whose error is below this.")
    ] = None,
    at: Annotated[
        list[str] | None, typer.Option(help="Fix an axis at its nearest value, as in rho=0.1.")
    ] = None,
    kind: Annotated[
        Literal["auto", "phase", "curve"], typer.Option(help="Draw a phase diagram, or curves.")
    ] = "auto",
) -> None:
    """Draw a sweep, finished or not, as a phase diagram or as curves."""
    output = output or results.with_suffix(".png")
    check_output("--output", output, FIGURE_SUFFIXES, [results])
    with reporting_failures():
        from gamp_jax.cli import experiments

        experiments.plot(results, output, metric, success, at or [], kind)


@app.command()
def demo(
    output: Annotated[
        Path, typer.Option(dir_okay=False, help="Where to save the figure (.png, .pdf or .svg).")
    ] = Path("demo.png"),
    size: Annotated[
        int, typer.Option(min=1000, help="The number of unknowns in the sparse recovery.")
    ] = 10**6,
    side: Annotated[
        int, typer.Option(min=32, max=192, help="The photograph's side, in pixels.")
    ] = 128,
) -> None:
    """Recover a sparse signal beside its prediction, then recover a photograph."""
    check_output("--output", output, FIGURE_SUFFIXES)
    with reporting_failures():
        from gamp_jax.cli.demonstration import run

        run(output, size, side)


@app.command()
def train(
    images: Annotated[
        list[Path], typer.Argument(exists=True, dir_okay=False, help="Photographs to learn from.")
    ],
    output: Annotated[Path, typer.Option(dir_okay=False, help="Where to save the denoiser.")],
    iterations: Annotated[
        int, typer.Option(min=1, help="The number of steps of the optimiser.")
    ] = 5000,
    seed: Seed = 0,
) -> None:
    """Train a convolutional denoiser for grey images, which gj.load reads back."""
    check_output("--output", output, (".npz",), images)
    with reporting_failures():
        from gamp_jax.cli import training

        _exit(training.train(images, output, iterations, seed))


def _exit(succeeded: bool) -> None:
    """End the command with exit code 0, or with 3 if it found no trustworthy answer."""
    raise typer.Exit(0 if succeeded else 3)
