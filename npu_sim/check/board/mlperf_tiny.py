"""The MLPerf Tiny protocol, as stock firmware speaks it.

- Connect: `name%` and `profile%` are asked until two replies agree. Stock firmware answers the probe `npu
  info` with an error.
- Load: `db load N%`, then `db HEX%` for each 31 bytes. `m-load-done` must come with the last chunk and no
  other; any fault starts again at `db load`.
- Read back: `db print%` is sent only once an answer has differed, since it takes twice as long as the load.
- Run: `infer 1 0%` and `results%` must give the same results. Only a first run is sure to see the input.
- Time: the slope from `infer 1 0%` to `infer N 0%`, modulo 2^32, cancels the time to print a stamp.
"""

import dataclasses
import math
import re
import statistics
import time
from collections.abc import Sequence

import numpy as np

from npu_sim.check.board.client import Client
from npu_sim.check.board.encodings import InputEncoding, encode, encoding_for, flipped
from npu_sim.check.board.link import Fault, SerialLink, abbreviated, twice
from npu_sim.check.board.readings import NUMBER, BoardReading, Printed, Score, Tensors, printing_step
from npu_sim.check.board.results import BoardReport
from npu_sim.errors import LinkError, UnsupportedError
from npu_sim.model import Model

_CHUNK_BYTES = 31
_SCORE_STEP = 0.001
_PRINTED_BYTES_PER_BYTE = 5
_PRINTED_BYTES_PER_VALUE = 24
_TIMER_MODULUS = 1 << 32
_TIMINGS = 3
_TIMED_SECONDS = 0.4
_MOST_TIMED_RUNS = 100
_RESULTS = re.compile(rf"m-results-\[\s*({NUMBER}(?:\s*,\s*{NUMBER})*)[\s,]*\]")


class MlperfTinyClient(Client):
    """Nothing here has a checksum, so what matters is asked twice or read back."""

    source = "mlperf-tiny"

    def __init__(
        self, link: SerialLink, model: Model, report: BoardReport, encoding: InputEncoding | None
    ) -> None:
        super().__init__(link, model, report)
        if model.graph.states:
            raise UnsupportedError(
                f"{model.name} keeps state between runs, which the MLPerf Tiny protocol can neither read nor "
                "reset; add the agent in tools/firmware to the board's firmware"
            )
        if not model.inputs:
            raise UnsupportedError(f"{model.name} has no input, and MLPerf Tiny firmware needs one")
        known = encoding or encoding_for(model, str(report.board.get("model_id")))
        self._use(known or InputEncoding.RAW)
        self._may_flip = known is None and all(each.dtype == np.int8 for each in model.inputs)

    def run(self, inputs: Tensors, what: str, verify: bool) -> Sequence[BoardReading]:
        data = encode(self.model, inputs, self._encoding)

        def attempt() -> Sequence[BoardReading]:
            self._load(data)
            if verify:
                self._read_back(data)
            # The runtime may reuse the input's memory, so only a first run has the right input.
            printed = _results(self._infer(1))
            if printed != _results(self._ask("results", self._results_bytes())):
                raise Fault("the results changed when they were read again")
            return self._readings(printed)

        return self.link.retrying(what, attempt)

    def measure(self, inputs: Tensors) -> None:
        data = encode(self.model, inputs, self._encoding)

        def attempt() -> float | None:
            self._load(data)
            times = [self._microseconds() for _ in range(_TIMINGS)]
            known = [each for each in times if each is not None]
            if known and len(known) < len(times):
                raise Fault("time stamps were lost")
            return statistics.median(known) if known else None

        microseconds = self.link.retrying("timing", attempt)
        if microseconds:
            self.report.latency_ms = microseconds / 1000
        else:
            self.report.note("Timing is unavailable: the firmware reports no time, as in an energy build.")

    def other_input(self, inputs: Tensors) -> Tensors | None:
        return {name: flipped(value) for name, value in inputs.items()} if self._may_flip else None

    def adopt_other_input(self) -> None:
        self._use(InputEncoding.UNSIGNED)
        self._may_flip = False
        self.report.note("The firmware subtracts 128 from each input byte, so inputs were sent unsigned.")

    def _use(self, encoding: InputEncoding) -> None:
        self._encoding = encoding
        self.report.board["encoding"] = str(encoding)

    def _ask(self, command: str, reply_bytes: int = 0, busy_until: str | None = None) -> list[str]:
        messages = self.link.ask(command, reply_bytes, busy_until)
        for message in messages:
            # After "Input db has" the firmware still runs, and prints a plausible result of stale data.
            if message.startswith(("e-[", "Input db has")):
                raise Fault(f"the board answered '{abbreviated(command)}' with '{abbreviated(message, 80)}'")
        return messages

    def _load(self, data: bytes) -> None:
        """Chunks have no offset and may be partly applied, so any fault starts the whole transfer again."""
        reply = self._ask(f"db load {len(data)}")
        for message in reply:
            # Another size in the message means that the command was damaged on its way.
            if re.match(rf"Supplied buffer size\D*{len(data)}\b", message):
                raise LinkError(
                    f"{self.model.name} needs {len(data):,} bytes of input, but the board says "
                    f"'{abbreviated(message, 80)}'; it seems to hold another model"
                )
        if f"m-[Expecting {len(data)} bytes]" not in reply:
            raise Fault(f"the board did not agree to take {len(data):,} bytes")
        for start in range(0, len(data), _CHUNK_BYTES):
            done = "m-load-done" in self._ask(f"db {data[start : start + _CHUNK_BYTES].hex()}")
            if done != (start + _CHUNK_BYTES >= len(data)):
                raise Fault("the transfer ended early" if done else "bytes of the input were lost")

    def _read_back(self, data: bytes) -> None:
        reply = self._ask("db print", _PRINTED_BYTES_PER_BYTE * len(data))
        rows = [message.removeprefix("m-buffer-") for message in reply if message.startswith("m-buffer-")]
        # Some small printf implementations pad with a space, or not at all.
        held = [digits.strip().lower().zfill(2) for row in rows for digits in row.split("-")]
        if "".join(held[: len(data)]) != data.hex():
            raise Fault("the input that was read back differs from the one that was sent")

    def _infer(self, runs: int) -> list[str]:
        reply = self._ask(f"infer {runs} 0", self._results_bytes(), busy_until="m-infer-done")
        for prefix, count in {"m-warmup-start-": 0, "m-infer-start-": runs}.items():
            for message in reply:
                if message.startswith(prefix) and message != f"{prefix}{count}":
                    raise Fault(f"the board answered 'infer {runs} 0' with '{abbreviated(message)}'")
        return reply

    def _microseconds(self) -> float | None:
        """The slope between one run and many, which cancels the time that printing the first stamp takes."""
        start = time.monotonic()
        single = _interval(self._infer(1))
        if single is None:
            return None
        took = time.monotonic() - start
        if 3 * took > self.link.infer_timeout:
            return single
        runs = min(max(int(_TIMED_SECONDS / max(took, 1e-3)), 2), _MOST_TIMED_RUNS)
        many = _interval(self._infer(runs))
        if many is None:
            raise Fault("time stamps were lost")
        return (many - single) / (runs - 1) if many > single else many / runs

    def _results_bytes(self) -> int:
        return _PRINTED_BYTES_PER_VALUE * sum(math.prod(each.shape) for each in self.model.outputs)

    def can_tell_apart(self, one: Tensors, other: Tensors) -> bool:
        """For an autoencoder the firmware prints only a score, in which small differences can cancel."""
        output, source = self.model.outputs[0], self.model.inputs[0]
        if math.prod(output.shape) != math.prod(source.shape):
            return super().can_tell_apart(one, other)
        score = Score(output, np.zeros(1), _SCORE_STEP, source)
        return bool(dataclasses.replace(score, values=score.expected(one)).compare(other).differing)

    def _readings(self, texts: list[str]) -> list[BoardReading]:
        outputs, source = self.model.outputs, self.model.inputs[0]
        ends = np.cumsum([math.prod(each.shape) for each in outputs]).tolist()
        if len(texts) == 1 < ends[0] == math.prod(source.shape):
            self.report.note(
                "This firmware gives only a mean squared error, so the output is not compared in full."
            )
            return [Score(outputs[0], np.array(texts, np.float64), printing_step(texts), source)]
        if len(texts) not in ends:
            raise Fault(
                f"the board gives {len(texts):,} results and {self.model.name} has {ends[-1]:,}; "
                "it seems to hold another model"
            )
        if len(texts) < ends[-1]:
            self.report.note(f"The firmware prints {ends.index(len(texts)) + 1} of the {len(ends)} outputs.")
        spans = zip(outputs, [0, *ends], ends, strict=False)
        return [
            self._recover(Printed.of(each, texts[at:end])) for each, at, end in spans if end <= len(texts)
        ]

    def _recover(self, printed: Printed) -> BoardReading:
        if not printed.is_representable():
            raise Fault(
                f"the board's results are not values that '{printed.tensor.name}' can hold at its scale of "
                f"{printed.tensor.scale or 1:g}; it seems to hold another model"
            )
        reading = printed.recovered()
        if reading is printed:
            self.report.note(
                f"'{printed.tensor.name}' is compared only to the digits that the firmware prints."
            )
        return reading


def identify(link: SerialLink) -> dict[str, object]:
    """What name% and profile% say."""
    reply = link.retrying(
        "identifying the board", lambda: twice(lambda: link.ask("name") + link.ask("profile"))
    )
    patterns = {
        "name": r"m-name-(.*?)(?:-\[.*)?",
        "vendor": r"m-name-.*?-\[(.*)\]",
        "firmware": r"m-profile-\[(.*)\]",
        "model_id": r"m-model-\[(.*)\]",
        "arithmetic": r"m-arithmetic-\[(.*)\]",
    }
    return {
        key: found[1]
        for key, pattern in patterns.items()
        for line in reply
        if (found := re.fullmatch(pattern, line))
    }


def _results(reply: Sequence[str]) -> list[str]:
    for message in reply:
        if found := _RESULTS.match(message):
            return [text.strip() for text in found[1].split(",")]
    raise Fault("the reply holds no readable m-results line")


def _interval(reply: Sequence[str]) -> int | None:
    laps = [int(found[1]) for message in reply if (found := re.fullmatch(r"m-lap-us-(-?\d{1,20})", message))]
    return (laps[1] - laps[0]) % _TIMER_MODULUS if len(laps) == 2 else None
