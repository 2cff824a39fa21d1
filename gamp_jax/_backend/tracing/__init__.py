"""A user's function is known by what it traces to, so a compiled run is never stale."""
