"""The bytes of a model, whether its file holds them as they are or as an array in C source."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from npu_sim import files, limits
from npu_sim.errors import ModelError
from npu_sim.formats.c_source import initialisers

C_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".inc", ".ino")

_SIGNATURES = {
    "tflite": rb"....TFL3",
    "executorch": rb"....(ET\d\d|BP\d\d)",
    "tosa": rb"....TOSA",
    "vela": rb"PK\x03\x04",
    # ONNX has no identifier. Its first field is the IR version, and another of ModelProto's follows.
    "onnx": rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]",
}
_SIGNATURE = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), pattern) for name, pattern in _SIGNATURES.items()), re.DOTALL
)
_ELEMENT_BYTES = (1, 2, 4, 8)
_MOST_INITIALISERS = 100_000
_CAUSES = {
    rb"\bINCBIN\s*\(|\.incbin\b": "It includes a binary file by name (INCBIN): load that file",
    rb"\{\s*#\s*include\b": "Its array's elements are in a file that it includes: load that file",
    rb"\btensor_data\d+\b": (
        "It looks like the output of Edge Impulse's EON Compiler, which turns the model into code: "
        "export it with TensorFlow Lite as the inference engine"
    ),
    rb"(?i)0x43,\s*0x4f,\s*0x50,\s*0x3[12]": (
        "It has a bare Ethos-U command stream, which does not say where its tensors are: "
        "load the .tflite or .npz that Vela wrote"
    ),
    rb"\bextern\b[^;\n]{0,200}\[": "It only declares an array: load the source file that defines it",
}
"""What a source without a model may be instead."""


class EmbeddedModel(NamedTuple):
    format: str
    content: bytes


def is_c_source(path: Path) -> bool:
    return path.suffix.lower() in C_SUFFIXES


def read_model_bytes(path: Path) -> bytes:
    return embedded_model(path).content if is_c_source(path) else files.read_bytes(path, ModelError)


def embedded_model(path: Path) -> EmbeddedModel:
    """The one array in a C source that starts with a model format's signature."""
    return _embedded_model(files.read_bytes(path, ModelError), str(path))


@functools.lru_cache(maxsize=1)
def _embedded_model(source: bytes, place: str) -> EmbeddedModel:
    """Cached, since the reader, Vela's driver and an oracle each ask for the same file."""
    found: dict[EmbeddedModel, str] = {}
    for count, array in enumerate(initialisers(source)):
        limits.check_limit(f"the number of arrays in {place}", count, _MOST_INITIALISERS)
        for width in _ELEMENT_BYTES:
            match = _SIGNATURE.match(array.head(width))
            if not match or (match.lastgroup in ("onnx", "vela") and width > 1):
                continue
            try:
                content = array.content(width)
            except ModelError as cause:
                raise ModelError(f"cannot read the array '{array.name}' in {place}: {cause}") from None
            if isinstance(array.body, str) or b"\0" in content:  # A message may spell a signature.
                found.setdefault(EmbeddedModel(str(match.lastgroup), content), array.name)
            break
    # A table of numbers can start like ONNX by chance, so any other signature counts for more.
    models = [model for model in found if model.format != "onnx"] or list(found)
    if len(models) > 1:
        names = ", ".join(f"'{found[model]}' ({len(model.content):,} bytes)" for model in models[:8])
        raise ModelError(
            f"{place} holds {len(models)} different models: {names}. Copy the one that you want to a file "
            "of its own, or put the others inside #if 0"
        )
    if not models:
        causes = [f". {cause}" for pattern, cause in _CAUSES.items() if re.search(pattern, source)]
        raise ModelError(
            f"{place} has no array that starts like a TFLite, ExecuTorch, TOSA, ONNX or raw Vela model"
            + "".join(causes[:1])
        )
    return models[0]
