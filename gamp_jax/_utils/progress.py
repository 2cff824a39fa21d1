"""The bar that long work shows."""

import warnings
from typing import Any

import jax

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "IProgress not found")  # A notebook then gets a text bar.
    from tqdm.auto import tqdm


def progress_bar(progress: bool | None, **options: Any) -> tqdm:
    """Return a tqdm bar with these `options`, which is shown if `progress` is True.

    None shows it on a terminal or in a notebook. Of several processes, only the first shows one.
    """
    is_hidden = progress is False or jax.process_index() > 0
    return tqdm(disable=is_hidden or (None if progress is None else False), **options)
