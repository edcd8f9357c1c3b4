"""What `compile` prints."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from npu_sim.deployment import Deployment
from npu_sim.report.estimates import summary


def on_terminal(made: Deployment, written: Sequence[Path]) -> Iterator[str]:
    yield summary(made.estimate)
    for role, side in (("Input ", made.inputs), ("Output", made.outputs)):
        for each in side:
            scaled = f", scale {each.scale:.9g}, zero point {each.zero_point}" if each.scale else ""
            yield f"{role}   {each.name}: {each.dtype}{list(each.shape)}{scaled}"
    yield f"Kernels  {', '.join(made.operators)}"
    yield f"Check    {made.verdict}"
    yield from (f"- {line}" for line in (*made.departures, *made.notes))
    if made.passed:
        yield f"Wrote {', '.join(map(str, written))}"
    elif any(each.is_miscompiled for each in made.departures):
        yield "Nothing was written: Vela miscompiled a layer. Replace it, or try another Vela with --vela."
    else:
        yield "Nothing was written. If this rounding is acceptable, allow it with --tolerance."
