"""Helpers that every layer shares: input checks, arrays, quadrature, files and progress bars."""
