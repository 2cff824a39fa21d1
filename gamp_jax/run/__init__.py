"""`simulate` and `state_evolution`, and the options and results that all runs share."""
