"""A sweep's results are collected here, and become an xarray Dataset and a file.

Version 2 of the file is NetCDF 3. Its attributes are `format`, `format_version`, and three JSON
strings: `configuration`; `functions`, with what the user's functions give on probe rows; and
`versions`, with an entry for each set of libraries that has added to it. `version1` migrates older
files.
"""

import importlib.metadata
import json
import struct
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

from gamp_jax import __version__
from gamp_jax._utils.files import check_version
from gamp_jax.engine.status import STATUS_NAMES
from gamp_jax.run.trajectory import Observable
from gamp_jax.sweeps import version1
from gamp_jax.sweeps.columns import CONVERGED, NOT_RUN, THEORY, UNCERTAINTY
from gamp_jax.sweeps.grid import Grid
from gamp_jax.sweeps.probes import Probes, are_alike, probes

_FORMAT, _VERSION = "gamp_jax sweep", 2
"""Each file states this name and version of its format, and a later version is refused."""
_MOST_BYTES = 2**31 - 4
"""NetCDF 3 allows one variable to have this many bytes."""


class ResultTable:
    """A `ResultTable` holds a sweep's results so far, and the options that produced them.

    The `configuration` holds those options as JSON values. A file is resumed only if its own
    configuration agrees.
    """

    def __init__(
        self, grid: Grid, trials: int, configuration: dict[str, Any], record: Observable | None
    ) -> None:
        self.grid, self.trials, self.configuration = grid, trials, configuration
        self.functions: Probes = {}
        """These summaries of the user's functions let a later sweep see whether they changed."""
        self._record, self._probes = record, cache(partial(probes, grid, record))
        self.columns: dict[str, np.ndarray] = {}
        """Each result has the shape [points, trials, ...], or for the theory [points, ...]."""
        self.versions = [_versions()]
        """This lists the libraries' versions for each set of them that has added results."""

    def declare(self, shapes: Mapping[str, np.ndarray | jax.ShapeDtypeStruct]) -> None:
        """Add a column for each result in `shapes`, which gives its shape and dtype in one run.

        A new column is filled with NaN, or with `NOT_RUN` if it holds integers. A column that
        exists keeps its values, and takes a wider dtype if it must.
        """
        for name, like in shapes.items():
            lead = (self.grid.count,) if name.startswith(THEORY) else (self.grid.count, self.trials)
            if name in self.grid.axes:
                raise ValueError(
                    f"{name} is both an axis of the grid and a result. Rename the axis."
                )
            if name in self.columns:
                if self.columns[name].shape[len(lead) :] != like.shape:
                    raise ValueError(f"The result {name} must have one shape at all points.")
                widest = np.promote_types(self.columns[name].dtype, like.dtype)
                self.columns[name] = self.columns[name].astype(widest, copy=False)
                continue
            size = np.prod((*lead, *like.shape), dtype=float) * like.dtype.itemsize
            if size > _MOST_BYTES:
                raise MemoryError(
                    f"The result {name} would take {size / 1e9:,.1f} GB, and the limit is 2.1 GB. "
                    "Split the sweep, or keep no history."
                )
            blank = np.nan if like.dtype.kind == "f" else NOT_RUN
            self.columns[name] = np.full((*lead, *like.shape), blank, like.dtype)

    def probe_functions(self) -> None:
        """Note what the user's functions compute, for a later sweep to compare with its own."""
        self.functions = self._probes(self.configuration["size"], self.configuration["steps"])

    def forget_theory(self) -> None:
        """Mark the prediction at every point as still to be computed."""
        if THEORY + "status" in self.columns:
            self.columns[THEORY + "status"][:] = NOT_RUN

    def dataset(self) -> xr.Dataset:
        """Return the results as the Dataset that `sweep` returns, with the grid's axes."""
        variables, columns = {}, dict(self.columns)
        if "status" in columns:
            columns["converged"] = columns["status"] == CONVERGED
        has_steps = self.configuration["history"]
        for name, values in columns.items():
            is_theory = name.startswith(THEORY)
            is_final = name.removeprefix(THEORY) in ("status", "steps", "converged") or (
                is_theory and self.configuration["theory"] == "fixed_point"
            )
            own = ["trial"] * (not is_theory) + ["step"] * (has_steps and not is_final)
            is_error = is_theory and name.removesuffix(UNCERTAINTY) in columns
            stem = name.removeprefix(THEORY).removesuffix(UNCERTAINTY if is_error else "")
            own += [f"{stem}_axis{k}" for k in range(values.ndim - 1 - len(own))]
            flags = {
                "flag_values": np.arange(NOT_RUN, len(STATUS_NAMES), dtype=np.int8),
                "flag_meanings": " ".join(["not_run", *STATUS_NAMES]),
            }
            shaped = values.reshape(self.grid.shape + values.shape[1:])
            variables[name] = (
                [*self.grid.axes, *own],
                shaped,
                flags if name.removeprefix(THEORY) == "status" else {},
            )
        coordinates = dict(self.grid.axes)
        coordinates |= {"trial": np.arange(self.trials, dtype=np.int32)} if self.trials else {}
        if has_steps:
            coordinates["step"] = np.arange(1, self.configuration["steps"] + 1, dtype=np.int32)
        attributes = {"format": _FORMAT, "format_version": _VERSION}
        attributes |= {
            name: json.dumps(getattr(self, name))
            for name in ("configuration", "functions", "versions")
        }
        return xr.Dataset(variables, coordinates, attributes)

    def to_netcdf(self) -> bytes | memoryview:
        """Return the contents of the table's file."""
        # NetCDF 3 takes a length of 0 to mean unlimited, and such a file cannot be read.
        empty = [name for name, values in self.columns.items() if not values.size]
        return self.dataset().drop_vars(empty).to_netcdf(engine="scipy")

    def resume(self, path: Path) -> None:
        """Copy the results in the file at `path` into this table, unless another sweep made them.

        The file may have fewer trials than this table, or more, and the table keeps the larger
        number. A file with other options, models or functions raises a `ValueError`.
        """
        stored = read_results(path)
        theirs, ours = (
            json.loads(stored.attrs["configuration"]),
            json.loads(json.dumps(self.configuration)),
        )
        held, is_first_version = stored.sizes.get("trial", 0), stored.attrs["format_version"] == 1
        if is_first_version:
            theirs = version1.migrated(theirs, ours, self.grid, self._record)
        of_trials = ("seed", "size", "transport")
        if not self.trials:
            self.configuration = ours = ours | {name: theirs[name] for name in of_trials}
        changed = [n for n in ours if theirs.get(n) != ours[n] and (held or n not in of_trials)]
        if not (changed or is_first_version):
            found = self._probes(theirs["size"], theirs["steps"])
            if not are_alike(json.loads(stored.attrs["functions"]), found, self.grid.count):
                changed = ["what a function of its models, or its record, computes"]
        if changed:
            raise ValueError(
                f"{path} is from another sweep, which differs in: {changed[0]}. It was left as it "
                "is. Choose another file."
            )
        self.trials = max(self.trials, held)
        earlier = json.loads(stored.attrs["versions"])
        self.versions = earlier + [v for v in self.versions if v not in earlier]
        for name, variable in stored.drop_vars("converged", errors="ignore").data_vars.items():
            values = variable.values.reshape(
                self.grid.count, *variable.shape[len(self.grid.shape) :]
            )
            is_theory = str(name).startswith(THEORY)
            self.declare({str(name): values[0, ...] if is_theory else values[0, 0, ...]})
            self.columns[str(name)][np.s_[:] if is_theory else np.s_[:, :held]] = values
        if is_first_version or theirs["size"] != ours["size"]:
            self.forget_theory()


def read_results(path: Path) -> xr.Dataset:
    """Return the Dataset in a sweep's file, and refuse a damaged file or one of another kind."""
    with open(path, "rb") as file:
        try:
            stored = xr.load_dataset(file, engine="scipy")
        except (ValueError, TypeError, IndexError, KeyError, struct.error):
            stored = xr.Dataset()
    if stored.attrs.get("format") != _FORMAT:
        raise ValueError(
            f"{path} is not a file from gj.sweep, or it is damaged. It was left as it is."
        )
    check_version(path, stored.attrs["format_version"], _VERSION)
    return stored


def _versions() -> dict[str, str]:
    """Return the installed versions of this library and of those that decide its numbers."""
    libraries = "jax", "jaxlib", "equinox", "numpy"
    return {"gamp_jax": __version__} | {n: importlib.metadata.version(n) for n in libraries}
