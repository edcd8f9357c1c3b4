"""Chooses which designs of a large grid to estimate, with Optuna's tree-structured Parzen estimator."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

from npu_sim.explore.sweep.judging import at_most, excess, price, provisioned
from npu_sim.explore.sweep.results import Budgets, Design, Metric
from npu_sim.explore.sweep.space import DesignSpace
from npu_sim.extras import import_extra

Estimator = Callable[[Sequence[int]], list[Design]]

_ROUNDS = 25
"""The designs of a round are estimated in parallel. Their number does not depend on the workers, so that a
seed gives the same search anywhere, and an interrupted one finds its rounds in the journal."""
_DRAWS = 2000
"""How many designs are drawn around a suggestion, before none is taken to be left that could win."""
_UNSCORED = 1e6
"""What Optuna is told in place of a figure that is not known."""


def search_designs(space: DesignSpace, budgets: Budgets, count: int, seed: int, estimate: Estimator) -> None:
    """Call `estimate` on at most `count` designs.

    With budgets it seeks the least price under them as constraints, and otherwise the whole front.
    """
    optuna = import_extra("optuna", "search")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        search = _Search(optuna, space, budgets, seed)
        while (left := count - len(search.estimated)) > 0:
            trials: dict[int, Any] = {}
            while len(trials) < min(left, math.ceil(count / _ROUNDS)) and search.ask(trials):
                pass
            if not trials:
                break
            search.tell(trials, estimate(list(trials)))
        if not search.estimated:
            estimate([0])  # No design was a valid target, and this one's rows say why.
    finally:
        optuna.logging.set_verbosity(verbosity)


class _Search:
    def __init__(self, optuna: Any, space: DesignSpace, budgets: Budgets, seed: int) -> None:
        self._optuna, self._space, self._budgets = optuna, space, budgets
        self._random = random.Random(seed)
        self._hardware: dict[int, Design] = {}
        self.estimated: dict[int, Design] = {}
        contenders = [target for target in space.targets if target.energy or budgets.energy_uj is None]
        has_area = budgets.area_mm2 is not None or all(target.area for target in contenders)
        self._prices: tuple[Metric, ...] = ("area_mm2",) if has_area else ("macs_per_cycle", "memory_bytes")
        self._objectives: tuple[Metric, ...] = (*self._prices, "latency_ms", "energy_uj", "accuracy_loss")
        self._best_price: tuple[float, ...] = (math.inf,)
        self._least_excess = math.inf
        self._study = optuna.create_study(
            directions=["minimize"] * (1 if budgets.limits else len(self._objectives)),
            sampler=optuna.samplers.TPESampler(seed=seed % (1 << 32), multivariate=True),
        )
        # The values of a field are taken to be listed in order, so that neighbours behave alike.
        self._distributions = {
            str(at): optuna.distributions.IntDistribution(0, extent - 1)
            if at
            else optuna.distributions.CategoricalDistribution(range(extent))
            for at, extent in enumerate(space.shape)
        }

    def ask(self, trials: dict[int, Any]) -> bool:
        """Add a design that is worth an estimate to `trials`. False if none was found.

        On a grid, Optuna soon repeats its suggestions. A neighbour then takes the suggestion's place.
        """
        trial = self._study.ask(self._distributions)
        suggested = [trial.params[name] for name in self._distributions]
        for draw in range(_DRAWS):
            number = self._space.number_at(self._near(suggested, draw))
            if number not in trials and self._could_win(number):
                break
        else:
            self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
            return False
        if draw:
            self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
            position = self._space.position_of(number)
            self._study.enqueue_trial(dict(zip(self._distributions, position, strict=True)))
            trial = self._study.ask(self._distributions)
        trials[number] = trial
        return True

    def _near(self, position: Sequence[int], draw: int) -> list[int]:
        """The position itself at draw 0, and then random ones that lie ever further from it."""
        moved = list(position)
        for _ in range(math.isqrt(draw)):
            at = self._random.randrange(len(moved))
            extent = self._space.shape[at]
            reach = 1 + extent * draw // _DRAWS
            moved[at] = min(max(moved[at] + self._random.randint(-reach, reach), 0), extent - 1)
        return moved

    def _could_win(self, number: int) -> bool:
        """The price needs no estimate, so none is spent on a design that is dearer than the best so far."""
        if number in self.estimated:
            return False
        if number not in self._hardware:
            self._hardware[number] = provisioned(self._space, number)
        design, limit = self._hardware[number], self._budgets.area_mm2
        if design.reason or (limit and at_most(design, "area_mm2") / limit - 1 > self._least_excess):
            return False
        return price(design, self._prices) <= self._best_price

    def tell(self, trials: dict[int, Any], designs: Sequence[Design]) -> None:
        for design in designs:
            self.estimated[design.number], trial = design, trials[design.number]
            over = math.inf if design.reason else excess(design)
            self._least_excess = min(self._least_excess, over)
            trial.set_constraint("budgets", min(over, _UNSCORED))
            if not self._budgets.limits:
                self._study.tell(trial, [getattr(design, figure) or 0 for figure in self._objectives])
                continue
            cost = price(design, self._prices)
            if design.meets_budgets:
                self._best_price = min(self._best_price, cost)
            # The memory's term stays below one MAC, so it only breaks ties.
            self._study.tell(
                trial, min(cost[0], _UNSCORED) + sum(math.log1p(each) / 100 for each in cost[1:])
            )
