"""`python -m gamp_jax` is the `gamp-jax` command."""

from gamp_jax.cli import app

app(prog_name="gamp-jax")
