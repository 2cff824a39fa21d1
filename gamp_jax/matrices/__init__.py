"""Stored matrices and operators: their products, their 8-bit copies, and a look at their design."""
