"""One job beside its peers, at equal accuracy, with all that is reported about it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.measuring import Gauge, bandwidth, in_fresh_process, samples, timed


@dataclass
class Race:
    job: str
    ours: Callable
    peers: dict[str, Callable]
    check: Callable
    """Asserts that an answer, ours or a peer's, is accurate enough."""
    target: float | None = 2
    traffic: float | None = None
    """The bytes that the plain algorithm reads, if memory is what limits it."""
    peer_share: float = 1
    """The part of the job that a peer is given. Its time is scaled up."""


def rows(quick, *entries):
    """A row for each (function that makes a `Race`, *its arguments)."""
    for entry in entries:
        yield _run(1, *entry) if quick else in_fresh_process(_run, 5, *entry)


def seconds(value):
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.3g} ms"


def _run(repeats, make, *arguments):
    race, gauge = make(*arguments), Gauge()
    first, answer = timed(race.ours)
    memory = gauge.added()
    race.check(answer)
    trials = {}
    for name, peer in race.peers.items():
        time.sleep(0.2 * (repeats > 1))
        trials[name], answer = timed(peer)
        race.check(answer)
    # A peer that is far behind another needs no more runs.
    names = [name for name, spent in trials.items() if spent < 3 * min(trials.values())]
    repeats = min(repeats, 3) if min(trials.values(), default=0) > 2 else repeats
    own, *others = samples([race.ours, *(race.peers[name] for name in names)], repeats)
    ours = statistics.median(own)
    facts = [f"±{(max(own) - min(own)) / 2 / ours:.0%}", f"first {seconds(first)}"]
    facts.append(f"{memory / 1e6:,.0f} MB")
    facts += [f"{race.traffic / ours / bandwidth():.0%} of bandwidth"] if race.traffic else []
    cell, target = f"{seconds(ours)} ({', '.join(facts)})", race.target
    if not names:
        return race.job, cell, "not installed", "", f"≥ {target}×" * bool(target), None
    theirs, name = min(zip(map(statistics.median, others), names, strict=True))
    ratio = theirs / race.peer_share / ours
    verdict = (f"≥ {target}×", ratio >= target) if target else ("", None)
    return race.job, cell, f"{seconds(ratio * ours)} ({name})", f"{ratio:.2f}×", *verdict
