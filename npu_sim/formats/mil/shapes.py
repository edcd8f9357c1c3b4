"""Gives each input one shape, from those that the program allows."""

from collections.abc import Mapping

from npu_sim.errors import InputError
from npu_sim.formats.mil.program import Flexibility, Function, Variable
from npu_sim.formats.open_shapes import with_placeholders
from npu_sim.ir import Shape


def bind_shapes(function: Function, wanted: Mapping[str, Shape]) -> dict[str, Shape]:
    """An input that is not in `wanted` has its default shape, or the one that goes with those that are."""
    flexibility = function.flexibility
    chosen = {**flexibility.defaults, **_combination(flexibility, wanted), **wanted}
    return {each.name: _checked(each, chosen.get(each.name), flexibility) for each in function.body.inputs}


def open_signatures(function: Function, wanted: Mapping[str, Shape]) -> dict[str, Shape]:
    """A range without a default of its own starts at its lower bound, which is 1 unless it was given."""
    ranges = function.flexibility.ranges
    dynamic = {name: [low != high for low, high in axes] for name, axes in ranges.items()}
    return with_placeholders(bind_shapes(function, wanted), dynamic, chosen=wanted)


def _combination(flexibility: Flexibility, wanted: Mapping[str, Shape]) -> Mapping[str, Shape]:
    listed = flexibility.enumerated
    given = {name: shape for name, shape in wanted.items() if any(name in each for each in listed)}
    if not given:
        return {}
    fitting = [each for each in listed if given.items() <= each.items()]
    if not fitting:
        allowed = sorted({tuple(each.get(name, ()) for name in given) for each in listed})
        asked = " with ".join(f"input '{name}' as {list(shape)}" for name, shape in given.items())
        options = ", ".join(" with ".join(str(list(shape)) for shape in each) for each in allowed)
        raise InputError(f"the model does not take {asked}; the allowed shapes are {options}")
    return max(fitting, key=lambda each: len(each.items() & flexibility.defaults.items()))


def _checked(variable: Variable, shape: Shape | None, flexibility: Flexibility) -> Shape:
    name, declared = variable.name, variable.type
    if None not in declared.shape:
        return tuple(extent or 0 for extent in declared.shape)
    if shape is None:
        raise InputError(
            f"input '{name}' is {declared} and has no default shape; give one with --shape or shapes="
        )
    if not declared.admits(shape):
        raise InputError(f"input '{name}' is {declared}, so it cannot have shape {list(shape)}")
    for axis, (extent, (low, high)) in enumerate(zip(shape, flexibility.ranges.get(name, ()), strict=False)):
        if extent < low or 0 <= high < extent:
            allowed = f"at least {low}" if high < 0 else f"from {low} to {high}"
            raise InputError(f"axis {axis} of input '{name}' must be {allowed}, not {extent}")
    return shape
