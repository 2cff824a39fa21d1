"""Users' functions are known by what they trace to, so a compiled run is never stale."""
