"""`solve`: plain AMP, the sturdier methods behind it, and the checks that judge them."""
