"""A disk with no room, for the tests of what the library stores."""

import resource
from contextlib import contextmanager


@contextmanager
def full_disk(room=100):
    """Make every write fail that would take a file beyond `room` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
