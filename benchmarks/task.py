"""The job that every row times: Bayes-optimal sparse recovery in float32."""

RHO, ALPHA, NOISE, STEPS = 0.1, 0.5, 1e-4, 30
