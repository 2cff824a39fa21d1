"""A user's function is known by what it traces to, so a compiled run is never stale.

`resolving` finds the program for a call. It keys on the `outlines` of the arguments, and on the
`keys` of the `traces` of those calls to users' code that `recording` has noted. `probing` uses the
same calls to describe users' code to a checkpoint.
"""
