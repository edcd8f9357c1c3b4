"""The registry of lowerings, and how refusals are gathered."""

import pytest

from npu_sim.errors import ModelError, UnsupportedError
from npu_sim.formats.kit.registry import Refusals, Registry, Trait, choice


def test_a_registry_lists_its_operators_and_their_traits():
    lowerings = Registry(handled_by_reader={"while"})
    lowerings.register("relu", "clip", traits=Trait.ELEMENTWISE | Trait.ORDER_PRESERVING)(abs)
    lowerings.register("sum")(sum)
    assert lowerings.supported() == {"relu", "clip", "sum", "while"}
    assert [kind for kind in lowerings if lowerings.has_trait(kind, Trait.ELEMENTWISE)] == ["relu", "clip"]


def test_every_refusal_is_listed_once():
    refusals = Refusals()
    for kind in ("sort", "while", "sort"):
        with refusals.collecting(kind):
            Registry(handled_by_reader={"while"}).require_supported(kind)
    with refusals.collecting("pad"):
        choice({"zeros": 0}, "wrap", "mode")
    with pytest.raises(UnsupportedError) as caught:
        refusals.raise_if_any("net cannot be loaded")
    assert str(caught.value).splitlines() == [
        "net cannot be loaded:",
        "  sort: this operator is not supported",
        "  pad: mode must be one of zeros, not 'wrap'",
    ]


def test_a_lowering_that_trips_over_a_damaged_file_names_the_layer():
    with pytest.raises(ModelError, match=r"conv: .*malformed"), Refusals().collecting("conv"):
        _ = [][1]
