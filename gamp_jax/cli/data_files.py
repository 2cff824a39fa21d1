"""The command reads its arrays from .npy, .npz, .mat and text files."""

from pathlib import Path

import numpy as np
import scipy  # Its parts load on first use.

from gamp_jax._utils import checks
from gamp_jax.cli.names import matching_indices
from gamp_jax.cli.tables import DenseOrSparse, Table, TextFormat, read_table


def split_source(source: str | Path) -> tuple[Path, str | None]:
    """Return the path and the name in `file.npz:name`, or the path and None if there is no name.

    A colon counts only if the part before it is a path that exists, and the whole is not.
    """
    path, _, name = str(source).rpartition(":")
    return (
        (Path(path), name)
        if path and not Path(source).exists() and Path(path).exists()
        else (Path(source), None)
    )


def read_array(
    source: str | Path, text: TextFormat | None = None, allow_missing: bool = False
) -> Table:
    """Read the only array in a file, or the array or the column that `file:name` picks.

    `text` and `allow_missing` go to `read_table`, if the file is text.
    """
    path, name = split_source(source)
    if not _is_text(path):
        arrays = _load_arrays(path)
        return Table(_as_floats(path, arrays, _chosen_key(path, arrays, name)))
    table = read_table(path, target=name, allow_missing=allow_missing, **text or {})
    if name is None:
        return table
    return Table(table.values[:, table.target], skipped_lines=table.skipped_lines)


def read_problem(
    matrix: str,
    y: str | None,
    target: str | None,
    text: TextFormat | None = None,
    allow_missing: bool = False,
) -> tuple[Table, Table]:
    """Return the matrix and the measurements y of a problem.

    Args:
        matrix: the matrix's file, which holds the measurements too if `y` is None.
        y: the file of the measurements, if they have their own.
        target: the name of the column or array in the matrix's file that holds the measurements.
        text: how to read a text file.
        allow_missing: whether a text file's measurements may have gaps, which are read as NaN.
    """
    path, name = split_source(matrix)
    if y is not None and target is not None:
        raise ValueError("Give the measurements as a file or as --target, not both.")
    if y is not None:
        design = read_array(matrix, text)
        measured = read_array(y, text, allow_missing)
    elif _is_text(path):
        table = read_table(path, target=target, allow_missing=allow_missing, **text or {})
        design, measured = _split_off_target(path, table)
    else:
        design, measured = _matrix_and_measurements(path, name, target)
    checks.shape(f"The matrix in {path}", design.values, (None, None))
    checks.count(f"The number of entries in {path}", np.prod(design.values.shape))
    values = measured.values.toarray() if hasattr(measured.values, "toarray") else measured.values
    if values.ndim == 2 and 1 in values.shape and values.size == design.values.shape[0]:
        values = values.ravel()
    return design, measured._replace(values=values)


def _split_off_target(path: Path, table: Table) -> tuple[Table, Table]:
    """Return a table's other columns as the matrix, and its target column as the measurements."""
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


def _matrix_and_measurements(
    path: Path, name: str | None, target: str | None
) -> tuple[Table, Table]:
    """Return the matrix and the measurements of a file with several arrays.

    The matrix is the array `name`, or else `A`, or else the only matrix. The measurements are the
    array `target`, or else `y`, or else the only vector.
    """
    if len(arrays := _load_arrays(path)) < 2:
        raise ValueError(f"{path} holds one array, so give the measurements as a second file.")
    sizes = {key: np.prod(a.shape) for key, a in arrays.items() if a.dtype.kind in "biufc"}
    vectors = [key for key in sizes if sizes[key] > 1 and sizes[key] in arrays[key].shape]
    is_plain = matching_indices("y", list(arrays)) or len(vectors) != 1
    target = _chosen_key(path, arrays, target or ("y" if is_plain else vectors[0]))
    rest = {key: array for key, array in arrays.items() if key != target}
    matrices = [key for key in rest if sizes.get(key, 0) > 1 and key not in vectors]
    name = name or ("A" if "A" in rest else matrices[0] if len(matrices) == 1 else None)
    chosen = _chosen_key(path, rest, name)
    return Table(_as_floats(path, arrays, chosen)), Table(_as_floats(path, arrays, target))


def _is_text(path: Path) -> bool:
    """Return whether the file is read as a table of text, as all but .npy, .npz and .mat are."""
    return path.suffix.lower() not in (".npy", ".npz", ".mat")


def _load_arrays(path: Path) -> dict[str, DenseOrSparse]:
    """Return the arrays in a .npy, .npz or .mat file by name. An unnamed one has the key ""."""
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


def _chosen_key(path: Path, arrays: dict[str, DenseOrSparse], name: str | None) -> str:
    """Return the key of the array called `name` in any case, or with no name of the only array."""
    keys = list(arrays)
    places = range(len(keys)) if name is None else matching_indices(name, keys)
    if len(places) == 1:
        return keys[places[0]]
    problem = "several arrays" if places else f"no array {name!r}" if keys else "no array"
    raise ValueError(f"{path} holds {problem}. Choose from {', '.join(keys)}, as {path}:NAME.")


def _as_floats(path: Path, arrays: dict[str, DenseOrSparse], key: str) -> DenseOrSparse:
    """Return `arrays[key]` as floats in this machine's byte order, whatever type the file has."""
    array, name = arrays[key], f"{path}:{key}" if key else str(path)
    if not hasattr(array, "tocsr"):
        return checks.numeric_array(name, array)
    array = array.tocsr()
    array.data = checks.numeric_array(name, array.data)
    return array
