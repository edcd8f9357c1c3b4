"""Holds the planner's lower bounds against the timing model."""

from npu_sim.compiler.scheduling.candidate_set import CandidateGroup
from npu_sim.machine.timing.queues import count_cycles


def assert_bounds_hold(graph, target, rng, samples):
    """Follow random edges down to one candidate, and take every bound on the way.

    The commands are those of the edge's own tasks, though the bounds and the price may be their twins'.
    """
    for edge in rng.choices(graph.edges, k=samples):
        choices, bounds = edge.candidates.choices, []
        while choices:
            # The smallest slots make thousands of tiles, which take long to write out.
            choice = rng.choice(sorted(choices, key=lambda each: -sum(each.scratch))[:12])
            bounds += [choice.cycles, *choice.bounds]
            if isinstance(choice, CandidateGroup):
                choices = list(choice.members())
            else:
                price = count_cycles(choice.write(edge.site, False), target)
                assert max(bounds) <= price + 1e-6
                assert price == count_cycles(choice.write(edge.candidates.site, True), target)
                break
