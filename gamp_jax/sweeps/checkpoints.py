"""A sweep reads and writes its checkpoint here. Of several processes, only the first does so."""

import os
import pickle
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from gamp_jax._utils.files import ExclusiveFile
from gamp_jax.sweeps.table import ResultTable

Result = TypeVar("Result")


class Checkpoint(ExitStack):
    """A `Checkpoint` reserves a file for one sweep, for the length of a `with` block.

    If the path is None, its methods do nothing.
    """

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        super().__init__()
        self._file = None if path is None else ExclusiveFile(path)

    def __enter__(self) -> "Checkpoint":
        def claim(file: ExclusiveFile) -> None:
            self.enter_context(file)

        self._on_first_process(claim)
        return self

    def resume(self, table: ResultTable) -> None:
        """Fill the table with any results in the file, and probe the user's functions for it."""

        def read(file: ExclusiveFile) -> tuple[int, dict[str, np.ndarray]]:
            if file.path.exists():
                table.resume(file.path)
            table.probe_functions()
            return table.trials, table.columns

        if found := self._on_first_process(read):
            table.trials, table.columns = found

    def create(self, table: ResultTable) -> None:
        """Write the file if there is none, so that a bad path shows before any long work."""
        self._on_first_process(lambda file: file.path.exists() or file.write(table.to_netcdf()))

    def save(self, table: ResultTable) -> None:
        """Replace the file with the table's present contents."""
        self._on_first_process(lambda file: file.write(table.to_netcdf()))

    def _on_first_process(self, action: Callable[[ExclusiveFile], Result]) -> Result | None:
        """Run `action` on the file in the first process, and return its result in every process.

        An error is raised in every process too, so that none is left waiting. With no file, the
        action is not run and the result is None.
        """
        if self._file is None:
            return None
        if jax.process_count() == 1:
            return action(self._file)
        result = failure = None
        if jax.process_index() == 0:
            try:
                result = action(self._file)
            except (ValueError, OSError, MemoryError) as error:
                failure = error
        message = np.frombuffer(pickle.dumps((result, failure)), np.uint8)
        length = int(multihost_utils.broadcast_one_to_all(np.int32(len(message))))
        message = multihost_utils.broadcast_one_to_all(np.resize(message, length))
        result, failure = pickle.loads(np.asarray(message, np.uint8).tobytes())
        if failure is not None:
            raise failure
        return result
