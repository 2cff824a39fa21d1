"""`python -m benchmarks [name ...]`: measure each target beside its baseline, and print a table."""

import sys

import jax

from benchmarks import engine, learning, real_data, sweeps, theory

SUITES = {
    "simulate": engine.simulate,
    "memory": engine.memory,
    "solve": engine.solve,
    "compile": engine.compilation,
    "fixed_points": theory.fixed_points,
    "thresholds": theory.thresholds,
    "tuning": learning.tuning,
    "gradients": learning.gradients,
    "photographs": learning.photographs,
    "learning": learning.learning,
    "bayes": real_data.bayes,
    "transform": real_data.transform,
    "diagram": sweeps.diagram,
    "sweep_memory": sweeps.sweep_memory,
    "finite_size": sweeps.finite_size,
}


def main(names):
    if unknown := set(names) - set(SUITES):
        sys.exit(f"Unknown benchmark {unknown.pop()!r}. Choose from: {', '.join(SUITES)}.")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| job | gamp_jax | baseline | result | target | met |\n|---|---|---|---|---|---|")
    missed = False
    for name in names or SUITES:
        for *cells, met in SUITES[name]():
            print(
                "|",
                " | ".join([*cells, "" if met is None else "yes" if met else "NO"]),
                "|",
                flush=True,
            )
            missed |= met is not None and not met
    sys.exit(int(missed))


if __name__ == "__main__":
    main(sys.argv[1:])
