"""Whatever the command reads ends in an answer, or in an error that names its cause."""

import pytest

from benchmarks import fuzzing


@pytest.mark.parametrize("target", fuzzing.TARGETS, ids=lambda target: target.__name__)
def test_random_input_is_answered_or_refused(target):
    outcomes, failures = fuzzing.fuzz(target, 200)
    assert not failures
    assert min(outcomes["answered"], outcomes["refused"]) >= 5
