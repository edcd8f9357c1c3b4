"""Coverage-guided fuzzing with atheris, which keeps the changes that reach new code."""

import gc
import random
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import NoReturn

from tools.fuzz.damage import damaged
from tools.fuzz.sample import Sample
from tools.fuzz.trial import MEMORY_BYTES, SECONDS, refusal_of

# Numba compiles the weight decoder from its bytecode, so that must stay as it is.
_PARSERS = ("npu_sim.formats", "npu_sim.ethosu", "npu_sim.check.board", "npu_sim.target")
_COMPILED = "npu_sim.ethosu.compression"


def run(samples: Sequence[Sample], seconds: int, seed: int, folder: Path) -> NoReturn:
    """An input's first byte picks the sample that the rest stands for. libFuzzer ends the process."""
    import atheris

    samples, corpus = samples[:256], folder / "corpus"
    corpus.mkdir(exist_ok=True)
    for number, sample in enumerate(samples):
        (corpus / f"sample-{number}").write_bytes(bytes([number]) + sample.content)
        refusal_of(partial(sample.use, sample.path))
    for function in _parser_functions():
        atheris.instrument_func(function)

    def one_input(data: bytes) -> None:
        number = data[0] % len(samples) if data else 0
        path = samples[number].copy_with(data[1:], folder / f"copy-{number}")
        refusal_of(partial(samples[number].use, path))

    def mutate(data: bytes, longest: int, seed: int) -> bytes:
        """libFuzzer's own changes mostly move bytes, which no offset in a flatbuffer survives."""
        if seed % 2 or len(data) < 2:
            return atheris.Mutate(data, longest)
        return (data[:1] + damaged(data[1:], random.Random(seed)))[:longest]

    # libFuzzer's time-out goes by the clock, and instrumented code is several times slower.
    settings = {"max_total_time": seconds, "seed": seed + 1, "timeout": 6 * SECONDS}
    settings |= {"rss_limit_mb": MEMORY_BYTES >> 20, "artifact_prefix": f"{folder}/"}
    settings |= {"verbosity": 0, "print_final_stats": 1}
    atheris.Setup(
        [sys.argv[0], str(corpus), *(f"-{k}={v}" for k, v in settings.items())],
        one_input,
        custom_mutator=mutate,
    )
    atheris.Fuzz()


def _parser_functions() -> list[FunctionType]:
    """Those that using the sound samples has imported."""
    functions = [each for each in gc.get_objects() if type(each) is FunctionType]
    return [
        function
        for function in functions
        if (module := function.__module__ or "").startswith(_PARSERS)
        and module != _COMPILED
        and function.__code__.co_filename.endswith(f"{module.rpartition('.')[2]}.py")
        and "<locals>" not in function.__qualname__
    ]
