"""Fixed points, free energies and thresholds of state evolution."""
