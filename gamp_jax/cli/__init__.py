"""This package is the `gamp-jax` command.

`entry` starts the process, and `commands` declares each command's options. The work is done in
`solving`, `predicting`, `experiments`, `demonstration` and `training`. Models are read by
`expressions`, and data by `data_files` and `tables`. `reports` shows the results, and `failures`
the errors.
"""

from gamp_jax.cli.commands import app

__all__ = ["app"]
