"""Many trials over a grid of parameters, on one core or a cluster."""
