"""These modules say how sure an estimate is, by variances and intervals."""
