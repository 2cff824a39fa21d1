"""A transport carries a message across an edge: by a stored matrix, a lazy one, or the limit."""
