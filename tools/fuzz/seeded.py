"""The seeded run: so many damaged copies of each subject's samples."""

import random
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tools.fuzz.sample import Sample
from tools.fuzz.trial import attempt, refusal_of


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    slowest_seconds: float = 0
    faults: dict[str, Path] = field(default_factory=dict)
    """The first file that gave each kind of fault. Its traceback is beside it."""


def run(samples: Sequence[Sample], trials: int, seed: int, folder: Path) -> Tally:
    tally, rng = Tally(), random.Random(seed)
    _warm_up(min(samples, key=lambda sample: len(sample.content)))
    shuffled = rng.sample(samples, len(samples))
    for number in range(trials):
        sample, own = shuffled[number % len(samples)], folder / f"{seed}-{number}"
        shutil.rmtree(own, ignore_errors=True)
        path = sample.copy_with(sample.damage(sample.content, rng), own)
        outcome = attempt(partial(sample.use, path))
        tally.outcomes["faults" if outcome.fault else "refused" if outcome.refusal else "accepted"] += 1
        tally.outcomes["out of memory"] += "not enough memory" in (outcome.refusal or "")
        tally.slowest_seconds = max(tally.slowest_seconds, outcome.seconds)
        if outcome.fault and outcome.fault not in tally.faults:
            tally.faults[outcome.fault] = path
            (own / "traceback.txt").write_text(f"A damaged copy of {sample.file}\n{outcome.trace}")
        else:
            shutil.rmtree(own)
    return tally


def _warm_up(sample: Sample) -> None:
    """Imports are paid for once, and not by each trial."""
    refusal_of(partial(sample.use, sample.path))
