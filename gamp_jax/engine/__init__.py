"""The engine runs the AMP iteration on a graph. It knows no model, ensemble or transport.

`iteration.py` takes one step, `onsager.py` computes the Onsager term, and `loop.py` repeats the
step. `ensemble.py` and `transport.py` state what the iteration asks of a matrix.
"""
