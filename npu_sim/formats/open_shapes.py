"""Input extents that a file leaves open, and that only the user can choose.

A converter stores 1 for a dynamic extent. That is a sensible batch, but a 1 x 1 image or a sequence of one
step would pass any budget. Such a model loads, so that it can be inspected, and nothing is planned for it.
"""

import os
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from npu_sim.errors import InputError, ModelError, UnsupportedError
from npu_sim.formats.tensors.opening import open_array
from npu_sim.ir import Shape

OPEN = -1
Signatures = Mapping[str, Shape | None]
"""For every input in order, its shape with OPEN for each extent still to choose; None for an open rank."""


class OpenShapeError(InputError, ModelError):
    """An input needs a shape from the user."""

    def __init__(self, message: str, signatures: Signatures | None = None) -> None:
        super().__init__(message)
        self.signatures = dict(signatures or {})

    @classmethod
    def of(cls, signatures: Signatures) -> "OpenShapeError":
        wanted = open_only(signatures)
        faults = (
            f"input '{name}' "
            + ("states no shape" if shape is None else f"has the free shape {shown(shape)}")
            for name, shape in wanted.items()
        )
        options = " ".join(_option(name, shape) for name, shape in wanted.items())
        return cls(f"{'; '.join(faults)}; choose with {options}, or with shapes= in Python", signatures)


def open_only(signatures: Signatures) -> dict[str, Shape | None]:
    return {name: shape for name, shape in signatures.items() if shape is None or OPEN in shape}


def shown(shape: Shape) -> str:
    return f"[{', '.join('?' if extent == OPEN else str(extent) for extent in shape)}]"


def with_placeholders(
    shapes: Mapping[str, Shape], dynamic: Mapping[str, Sequence[bool]], chosen: Collection[str]
) -> dict[str, Shape]:
    """The signatures of inputs that have these shapes and `dynamic` extents; none if nothing is open.

    The user gave the shapes of the inputs in `chosen`. A first axis is the batch, but that of a vector, such
    as a waveform, only if another input has a dynamic batch too.
    """
    has_batch = any(len(flags) > 1 and flags[0] for flags in dynamic.values())

    def signature(name: str, shape: Shape) -> Shape:
        first, flags = int(len(shape) > 1 or has_batch), () if name in chosen else dynamic.get(name, ())
        free = {axis for axis, flag in enumerate(flags) if flag and axis >= first}
        return tuple(OPEN if axis in free and extent == 1 else extent for axis, extent in enumerate(shape))

    signatures = {name: signature(name, shape) for name, shape in shapes.items()}
    return signatures if open_only(signatures) else {}


@contextmanager
def lowering_placeholders(signatures: Signatures) -> Iterator[None]:
    """A placeholder is often too small for the model's kernels. The cure is then a shape, so ask for one."""
    try:
        yield
    except ModelError as cause:
        if not signatures or isinstance(cause, UnsupportedError):
            raise
        message = f"{OpenShapeError.of(signatures)}. With 1 for each '?': {cause}"
        raise OpenShapeError(message, signatures) from cause


def shapes_in_files(signatures: Signatures, sources: Sequence[str | os.PathLike[str]]) -> dict[str, Shape]:
    """The open shapes that .npy and .npz files settle. `sources` are as `open_dataset` takes them."""
    named, unnamed = {}, []
    for source in map(str, sources):
        if name := max((name for name in signatures if source.startswith(f"{name}=")), key=len, default=""):
            named[name] = Path(source.removeprefix(f"{name}="))
        else:
            unnamed.append(Path(source))
    waiting = [name for name in signatures if name not in named]
    paths = named | dict(zip(waiting, unnamed * len(waiting) if len(unnamed) == 1 else unnamed, strict=False))
    shapes = {}
    for name, signature in open_only(signatures).items():
        if signature is None or name not in paths or paths[name].suffix.lower() not in (".npy", ".npz"):
            continue
        stored = open_array(paths[name], name, None).shape
        # One more leading axis counts the samples of a data set, and so may the batch axis itself.
        if len(stored) - len(signature) in (0, 1):
            pairs = list(zip(signature, stored[-len(signature) :], strict=True))
            if all(fixed in (OPEN, extent) for fixed, extent in pairs[1:]):
                shapes[name] = tuple(extent if fixed == OPEN else fixed for fixed, extent in pairs)
    return shapes


def _option(name: str, shape: Shape | None) -> str:
    extents = "..." if shape is None else ",".join("N" if extent == OPEN else str(extent) for extent in shape)
    return f"--shape {shlex.quote(f'{name}={extents}')}"
