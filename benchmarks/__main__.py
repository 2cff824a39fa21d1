"""Measure each target beside its baseline in one run, and print a table."""

import argparse
import os
import sys

# The peers and the fresh processes share the GPU with this one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import (
    command,
    engine,
    learning,
    longevity,
    real_data,
    recovery,
    regression,
    sweeps,
    tables,
    theory,
    uncertainty,
    width,
)

PEERS = (
    recovery.solve,
    recovery.simulate,
    recovery.gpu,
    regression.lasso,
    regression.logistic,
    regression.hard,
    theory.theory,
    command.command,
)
OTHERS = (
    width.width_models,
    width.width_arrays,
    width.width_estimators,
    engine.lazy,
    engine.memory,
    engine.compilation,
    learning.tuning,
    learning.gradients,
    learning.photographs,
    learning.learning,
    real_data.bayes,
    real_data.transform,
    sweeps.diagram,
    sweeps.sweep_memory,
    sweeps.finite_size,
    longevity.longevity,
    tables.tables,
    uncertainty.uncertainty,
)
SUITES = {suite.__name__: suite for suite in PEERS + OTHERS}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    listed = f"of {', '.join(SUITES)}. By default the first {len(PEERS)}, which have peers"
    parser.add_argument("names", nargs="*", help=listed)
    parser.add_argument("--quick", action="store_true", help="small jobs: check answers, not times")
    given = parser.parse_args()
    known = [suite.__name__ for suite in PEERS] if given.quick else SUITES
    if unknown := set(given.names) - set(known):
        parser.error(f"there is no benchmark {unknown.pop()!r}. Choose from: {', '.join(known)}.")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| job | gamp_jax | baseline | result | target | met |\n|---|---|---|---|---|---|")
    missed = False
    for suite in [SUITES[name] for name in given.names] or PEERS:
        for *cells, met in suite(quick=True) if given.quick else suite():
            verdict = "" if met is None or given.quick else "yes" if met else "NO"
            print("|", " | ".join([*cells, verdict]), "|", flush=True)
            missed |= verdict == "NO"
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
