"""`python -m gamp_jax` is the `gamp-jax` command."""

from gamp_jax.cli.entry import main

main()
