"""Gradients that plain automatic differentiation would get wrong, or could not afford."""
