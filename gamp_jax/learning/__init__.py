"""Choosing parameters: by gradient, or from the data alone."""
