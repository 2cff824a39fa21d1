"""Execute the notebooks, two at a time, and exit with 1 if any raises an error or warns.

python notebooks/check.py [notebook ...]            at a small size, changing no file
python notebooks/check.py --store [notebook ...]    at full size, storing outputs and figures
"""

import argparse
import base64
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

FOLDER = Path(__file__).resolve().parent
README_FIGURE = FOLDER.parent / "docs" / "figure.png"
# The native logs of XLA and the kernel go to the terminal, and not into a cell's output.
KERNEL_OPTIONS = ["--IPKernelApp.capture_fd_output=False", "--IPKernelApp.log_level=ERROR"]


def execute(path, store):
    """Return what went wrong, or an empty string."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook,
        timeout=1800,
        record_timing=False,
        coalesce_streams=True,
        extra_arguments=KERNEL_OPTIONS,
    )
    environment = os.environ | {
        "GAMP_JAX_SMALL": "0" if store else "1",
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }
    try:
        client.execute(env=environment)
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        return f"{type(error).__name__}: {error}"
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    warnings = "".join(output.text for output in outputs if output.get("name") == "stderr")
    if store and not warnings:
        save(notebook, path)
    return warnings


def save(notebook, path):
    """Write the notebook, and the figure of a cell tagged `readme`."""
    nbformat.write(notebook, path)
    for cell in notebook.cells:
        if "readme" in cell.metadata.get("tags", []):
            (figure,) = cell.outputs
            README_FIGURE.write_bytes(base64.b64decode(figure.data["image/png"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default all of them")
    parser.add_argument("--store", action="store_true", help="run at full size, and save outputs")
    arguments = parser.parse_args()
    paths = arguments.notebooks or sorted(FOLDER.glob("*.ipynb"))
    if missing := [str(path) for path in paths if not path.is_file()]:
        parser.error(f"no such notebook: {', '.join(missing)}")

    has_failed = False
    with ThreadPoolExecutor(2) as pool:
        faults = pool.map(partial(execute, store=arguments.store), paths)
        for path, fault in zip(paths, faults, strict=True):
            print(f"{path.name}: FAILED\n{fault}" if fault else f"{path.name}: ok", flush=True)
            has_failed |= bool(fault)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
