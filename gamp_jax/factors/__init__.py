"""Priors, channels, penalties and losses: pure functions of fields."""
