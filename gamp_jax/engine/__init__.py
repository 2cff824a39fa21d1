"""Graphs, Onsager traces, the iteration and its three transports. Knows no model."""
