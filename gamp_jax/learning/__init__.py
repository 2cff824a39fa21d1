"""These modules choose a model's parameters, by gradient or from the data alone.

`tuning` holds `tune`, which descends a loss. `em` holds `learn`, which runs expectation
maximisation (EM). `recovery` holds `recover`, which chooses between EM and the fits in `tables`.
"""
