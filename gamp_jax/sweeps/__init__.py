"""`sweep` runs many trials over a grid of parameters, on one core or on a cluster.

`grid` builds the model at each point, and `plan` groups the points that can share a compiled
program. `jobs` says what one run computes, and `batches` runs many at once. `table` collects the
results, and `checkpoints` keeps them in a file. `fingerprints`, `probes` and `version1` decide
whether a file belongs to this sweep.
"""
