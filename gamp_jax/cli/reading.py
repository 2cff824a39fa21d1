"""Arrays from .npy, .npz, .mat and text files."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy  # Its parts load on first use.

from gamp_jax._utils import checks
from gamp_jax.cli.cells import places_of
from gamp_jax.cli.tables import Table, read_table


def split_source(source: str | Path) -> tuple[Path, str | None]:
    """`file.npz:name` as the file and the name."""
    path, _, name = str(source).rpartition(":")
    return (
        (Path(path), name)
        if path and not Path(source).exists() and Path(path).exists()
        else (Path(source), None)
    )


def read_array(source: str | Path, **options: Any) -> Table:
    """Read the only array in a file, or the array or the column that `file:name` picks.

    `options` are those of `read_table`.
    """
    path, name = split_source(source)
    if not _is_text(path):
        arrays = _contents(path)
        return Table(_numeric(path, arrays, _chosen(path, arrays, name)))
    table = read_table(path, target=name, **options)
    if name is None:
        return table
    return Table(table.values[:, table.target], skipped_lines=table.skipped_lines)


def read_problem(
    matrix: str, y: str | None, target: str | None, allow_missing: bool = False, **options: Any
) -> tuple[Table, Table]:
    """Read the matrix and the measurements, which may have gaps if `allow_missing` is set."""
    path, name = split_source(matrix)
    if y is not None and target is not None:
        raise ValueError("Give the measurements as a file or as --target, not both.")
    if y is not None:
        design = read_array(matrix, **options)
        measured = read_array(y, allow_missing=allow_missing, **options)
    elif _is_text(path):
        table = read_table(path, target=target, allow_missing=allow_missing, **options)
        design, measured = _without_target(path, table)
    else:
        design, measured = _pair(path, name, target)
    checks.shape(f"The matrix in {path}", design.values, (None, None))
    checks.count(f"The number of entries in {path}", np.prod(design.values.shape))
    values = measured.values.toarray() if hasattr(measured.values, "toarray") else measured.values
    if values.ndim == 2 and 1 in values.shape and values.size == design.values.shape[0]:
        values = values.ravel()
    return design, measured._replace(values=values)


def _without_target(path: Path, table: Table) -> tuple[Table, Table]:
    if table.target is None or table.names is None:
        found = f"Its columns are {', '.join(table.names)}." if table.names else "It has no header."
        raise ValueError(
            f"Give a file of measurements, or name a column of {path} with --target. {found:.400}"
        )
    if len(table.names) == 1:
        raise ValueError(f"{path} has no column of numbers but {table.names[0]}.")
    names = table.names[: table.target] + table.names[table.target + 1 :]
    parts = np.delete(table.values, table.target, 1), table.values[:, table.target].copy()
    matrix, y = (
        (part if part.imag.any() else part.real for part in parts)
        if table.values.dtype.kind == "c"
        else parts
    )
    return table._replace(values=matrix, names=names, target=None), Table(y)


def _pair(path: Path, name: str | None, target: str | None) -> tuple[Table, Table]:
    """Return the matrix and the measurements of a file with several arrays."""
    if len(arrays := _contents(path)) < 2:
        raise ValueError(f"{path} holds one array, so give the measurements as a second file.")
    sizes = {key: np.prod(a.shape) for key, a in arrays.items() if a.dtype.kind in "biufc"}
    vectors = [key for key in sizes if sizes[key] > 1 and sizes[key] in arrays[key].shape]
    is_plain = places_of("y", list(arrays)) or len(vectors) != 1
    target = _chosen(path, arrays, target or ("y" if is_plain else vectors[0]))
    rest = {key: array for key, array in arrays.items() if key != target}
    matrices = [key for key in rest if sizes.get(key, 0) > 1 and key not in vectors]
    name = name or ("A" if "A" in rest else matrices[0] if len(matrices) == 1 else None)
    chosen = _chosen(path, rest, name)
    return Table(_numeric(path, arrays, chosen)), Table(_numeric(path, arrays, target))


def _is_text(path: Path) -> bool:
    return path.suffix.lower() not in (".npy", ".npz", ".mat")


def _contents(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            if path.suffix.lower() == ".mat":
                return {
                    key: value for key, value in scipy.io.loadmat(file).items() if key[:2] != "__"
                }
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"": loaded}
            return (
                {"": scipy.sparse.load_npz(path)}
                if {"format", "data", "shape"} <= set(loaded)
                else {key: np.asarray(value) for key, value in loaded.items()}
            )
        except NotImplementedError:
            raise ValueError(f"{path} is a MATLAB v7.3 file. Save it with -v7.") from None
        except MemoryError:
            raise
        except Exception as error:  # The readers raise errors of a dozen kinds on a damaged file.
            raise ValueError(f"{path} is not a {path.suffix} file of numbers: {error}") from None


def _chosen(path: Path, arrays: dict[str, Any], name: str | None) -> str:
    """Return the key of the array called `name`, in any case, or of the only one."""
    keys = list(arrays)
    places = range(len(keys)) if name is None else places_of(name, keys)
    if len(places) == 1:
        return keys[places[0]]
    problem = "several arrays" if places else f"no array {name!r}" if keys else "no array"
    raise ValueError(f"{path} holds {problem}. Choose from {', '.join(keys)}, as {path}:NAME.")


def _numeric(path: Path, arrays: dict[str, Any], key: str) -> Any:
    """Return the array with floats of this machine's byte order, whatever type the file has."""
    array, name = arrays[key], f"{path}:{key}" if key else str(path)
    if not hasattr(array, "tocsr"):
        return checks.numeric_array(name, array)
    array = array.tocsr()
    array.data = checks.numeric_array(name, array.data)
    return array
