"""Arrays from .npy, .npz, .mat and text files."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy  # Its parts load on first use.

from gamp_jax.cli.tables import read_table


def split_source(source: str | Path) -> tuple[Path, str | None]:
    """`file.npz:name` as the file and the name."""
    path, _, name = str(source).rpartition(":")
    return (
        (Path(path), name)
        if path and not Path(source).exists() and Path(path).exists()
        else (Path(source), None)
    )


def read_array(source: str | Path, **options: Any) -> Any:
    """The only array in a file, or the one that `file:name` picks. `options` are for text."""
    path, name = split_source(source)
    arrays = _contents(path, **options)
    return _pick(path, arrays, name)


def read_problem(
    matrix: str, y: str | None, target: str | None, **options: Any
) -> tuple[Any, Any, list[str] | None]:
    """The matrix, the measurements and any names of the columns, from one file or two."""
    path, name = split_source(matrix)
    names = None
    if y is not None and target is not None:
        raise ValueError("Give the measurements as a file or as --target, not both.")
    if _is_text(path):
        values, names = read_table(path, **options)
        if y is None:
            if target not in (names or []):
                found = f"Its columns are {', '.join(names)}." if names else "It has no header."
                raise ValueError(
                    f"Give a file of measurements, or name a column of {path} with --target. "
                    f"{found:.400}"
                )
            assert names is not None
            index = names.index(target)
            return np.delete(values, index, 1), values[:, index], names[:index] + names[index + 1 :]
    else:
        arrays = _contents(path)
        if y is None:
            if len(arrays) < 2:
                raise ValueError(
                    f"{path} holds one array, so give the measurements as a second file."
                )
            vectors = [
                key
                for key, array in arrays.items()
                if np.size(array) > 1 and 1 in (*array.shape, array.ndim)
            ]
            target = target or ("y" if "y" in arrays or len(vectors) != 1 else vectors[0])
            measurements = _pick(path, arrays, target)
            rest = {key: array for key, array in arrays.items() if key != target}
            values = _pick(path, rest, name or ("A" if "A" in rest else None))
            return values, _as_columns(measurements, values), None
        values = _pick(path, arrays, name)
    return values, _as_columns(read_array(y, **options), values), names


def _as_columns(y: Any, matrix: Any) -> Any:
    """A single row or column is a vector."""
    y = y.toarray() if hasattr(y, "toarray") else y
    return y.ravel() if y.ndim == 2 and 1 in y.shape and y.size == matrix.shape[0] else y


def _is_text(path: Path) -> bool:
    return path.suffix.lower() not in (".npy", ".npz", ".mat")


def _contents(path: Path, **options: Any) -> dict[str, Any]:
    if _is_text(path):
        return {"": read_table(path, **options).values}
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
                else dict(loaded)
            )
        except NotImplementedError:
            raise ValueError(f"{path} is a MATLAB v7.3 file. Save it with -v7.") from None
        except (
            ValueError,
            EOFError,
            IndexError,
            OSError,
            zipfile.BadZipFile,
            scipy.io.matlab.MatReadError,
        ) as error:
            raise ValueError(f"{path} is not a {path.suffix} file of numbers: {error}") from None


def _pick(path: Path, arrays: dict[str, Any], name: str | None) -> Any:
    if name is None and len(arrays) == 1:
        return next(iter(arrays.values()))
    if name not in arrays:
        problem = "several arrays" if name is None else f"no array {name!r}"
        raise ValueError(
            f"{path} holds {problem}. Choose from {', '.join(arrays)}, as {path}:NAME."
        )
    return arrays[name]
