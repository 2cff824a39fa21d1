"""The factors of a model are its priors, channels, penalties, losses and denoisers.

`base` states their interface. The closed forms are in `priors`, `row_priors`, `channels`,
`label_channels`, `piecewise`, `complex_factors`, `penalties`, `losses` and `cross_entropy`.
`derived` makes factors from a user's function: by adaptive quadrature for a density (`tilted`,
`subdivision`, `cells`, `switches`, `histogram`), and by bisection for a convex function
(`implicit`, `convexity`).
"""
