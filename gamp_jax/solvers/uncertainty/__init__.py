"""These modules say how sure an estimate is, by variances and intervals.

`auditing` looks for flaws under which a solver's posterior variances do not hold, `corrections`
computes better variances where it can, and `intervals` holds `debias` for the LASSO.
"""
