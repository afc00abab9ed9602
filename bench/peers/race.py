"""A watched run and a plain one take turns, so that both see the same machine."""

import statistics
import time
from dataclasses import dataclass

from peers.runner import Runner, bytes_per_step, peak_bytes, seconds_for

_WARM_UP_TURNS = 2


@dataclass(frozen=True)
class Race:
    turns: list[tuple[float, float]]  # Seconds for a step, plain and watched.
    bytes_per_step: float
    added_peak_bytes: int

    @property
    def plain_seconds(self) -> float:
        return statistics.median(plain for plain, _ in self.turns)

    @property
    def quartiles(self) -> list[float]:
        return statistics.quantiles([watched / plain for plain, watched in self.turns], n=4, method="inclusive")

    @property
    def ratio(self) -> float:
        return self.quartiles[1]

    @property
    def ratio_of_totals(self) -> float:
        """It counts work that is done in few of the turns."""
        return sum(watched for _, watched in self.turns) / sum(plain for plain, _ in self.turns)


def race(plain: Runner, watched: Runner, *, steps: int, pairs: int, seconds: float = 0) -> Race:
    """Runs at least `pairs` pairs of turns, and for at least `seconds`. Who goes first alternates."""
    for runner in [plain, watched] * _WARM_UP_TURNS:
        runner.ask(seconds_for, steps)
    turns: list[tuple[float, float]] = []
    deadline = time.monotonic() + seconds
    while len(turns) < pairs or time.monotonic() < deadline:
        order = (plain, watched) if len(turns) % 2 else (watched, plain)
        taken = {runner: runner.ask(seconds_for, steps) / steps for runner in order}
        turns.append((taken[plain], taken[watched]))
    added_peak = watched.ask(peak_bytes) - plain.ask(peak_bytes)
    return Race(turns, watched.ask(bytes_per_step, (len(turns) + _WARM_UP_TURNS) * steps), added_peak)
