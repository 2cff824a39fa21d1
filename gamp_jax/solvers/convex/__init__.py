"""These modules serve convex problems alone: duality gaps, descent and multipliers."""
