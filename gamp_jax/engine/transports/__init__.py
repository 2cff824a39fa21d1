"""What carries a message across an edge: a stored matrix, a lazy one, or the limit."""
