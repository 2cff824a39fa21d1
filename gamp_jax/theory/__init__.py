"""These modules find the fixed points, free energies and thresholds of state evolution.

`fixed_points` and `thresholds` hold the public functions. A fixed point comes from one of three
forms of state evolution: `bayes` integrates a Bayes-optimal chain by quadrature, `mismatched` does
so for any student of a scalar GLM, and `sampled` runs all other models on samples.
"""
