"""Finds the outer tensors that control-flow bodies capture, and sorts a block's operators topologically."""

import heapq
from collections import defaultdict
from collections.abc import Collection

from npu_sim import limits
from npu_sim.formats.tosa.document import Document
from npu_sim.formats.tosa.fields import Record


class Scopes:
    """A body may use variables, and converters also let it read tensors of the graphs around it."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._outer_names: dict[str, set[str]] = {}

    def captured_by(self, operator: Record, depth: int = 0) -> set[str]:
        """The names from outside that an operator's bodies use, beyond its own inputs."""
        if operator["attribute_type"] not in ("CondIfAttribute", "WhileLoopAttribute"):
            return set()
        return set().union(
            *(self._outside(body, depth + 1) for body in (operator["attribute"] or {}).values())
        )

    def running_order(self, block: Record, available: Collection[str]) -> list[int]:
        """The topological order nearest to the file's. Operators with an undefined operand go last."""
        listed = block["operators"]
        missing = [
            {name for name in (*operator["inputs"], *self.captured_by(operator)) if name not in available}
            for operator in listed
        ]
        readers = defaultdict(list)
        for position, names in enumerate(missing):
            for name in names:
                readers[name].append(position)
        ready = [position for position, names in enumerate(missing) if not names]
        order = []
        while ready:
            order.append(heapq.heappop(ready))
            for name in listed[order[-1]]["outputs"]:
                for position in readers.pop(name, ()):
                    missing[position].discard(name)
                    if not missing[position]:
                        heapq.heappush(ready, position)
        return order + [position for position, names in enumerate(missing) if names]

    def _outside(self, body: str, depth: int) -> set[str]:
        limits.check_limit("the nesting of control flow", depth, limits.NESTING_DEPTH)
        if body not in self._outer_names:
            block = self._document.block(body)
            read, written = set(block["outputs"]), set()
            for operator in block["operators"]:
                read.update(operator["inputs"], self.captured_by(operator, depth))
                written.update(operator["outputs"])
            variables = (read | written) & self._document.variables.keys()
            self._outer_names[body] = (read - written - set(block["inputs"])) | variables
        return self._outer_names[body]
