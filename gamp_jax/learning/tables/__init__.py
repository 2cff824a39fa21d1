"""These modules fit a linear model to a table: a matrix whose columns may be linked in any way.

AMP's theory does not hold there, so several methods run in NumPy and are judged on held-out rows.
`fit` is the entry point. It has `stacking` weigh ridge regression and the LASSO (`convex`), a Gibbs
sampler (`gibbs`) and VAMP (`vamp`), on the folds of `cross_validation`.
"""
