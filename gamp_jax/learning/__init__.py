"""These modules choose a model's parameters, by gradient or from the data alone.

`tuning` holds `tune`, which descends a loss. `evidence` holds `learn`, which runs expectation
maximisation (EM). `recovery` holds `recover`, which chooses between EM and the fits in `tables`.
"""
