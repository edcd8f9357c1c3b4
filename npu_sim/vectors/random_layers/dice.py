"""Random choices that lean towards the coverpoints' values that a layer aims at."""

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from npu_sim.vectors.coverage.step_points import Point
from npu_sim.vectors.random_layers.values import Fill, Style

T = TypeVar("T")


class RejectedDrawError(Exception):
    """This draw breaks a limit or a constraint, and another is needed."""


class Dice(random.Random):
    aim: Mapping[str, str]
    """The wanted value of some coverpoints. It is a wish: only the finished layer's own points count."""

    def chance(self, share: float) -> bool:
        return self.random() < share

    def pick(self, point: str, options: Sequence[T]) -> T:
        """The wanted value if it is among `options`, in which a value may stand twice to be more likely."""
        if not options:
            raise RejectedDrawError(f"no {point} is left to choose")
        wanted = [each for each in options if str(each) == self.aim.get(point)]
        return self.choice(wanted or options)

    def corner(self, point: str, corners: Sequence[str], share: float) -> str | None:
        """The wanted value, and otherwise one of `corners` in this share of draws."""
        return self.aim.get(point) or (self.choice(corners) if self.chance(share) else None)

    def wants(self, *prefixes: str) -> bool:
        return any(point.startswith(prefixes) for point in self.aim)

    def missed(self, prefix: str, points: Iterable[Point]) -> int:
        """How many wanted values of the coverpoints with this prefix are not among `points`."""
        wanted = {each for each in self.aim.items() if each[0].startswith(prefix)}
        return len(wanted - set(points)) if wanted else 0

    def fill(self, low: int, high: int, style: Style = "uniform") -> Fill:
        return Fill(seed=self.getrandbits(32), low=low, high=high, style=style)

    def within(self, point: str, span: tuple[int, int], usual: int, share: float = 0.06) -> int:
        """`usual`, held to `span`, or one of that span's ends."""
        end = self.corner(point, ["least", "greatest"], share)
        return {"least": span[0], "greatest": span[1]}.get(end or "", min(max(usual, span[0]), span[1]))
