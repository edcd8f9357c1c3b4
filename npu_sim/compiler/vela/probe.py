"""A script that gives Vela many small files in one process, and marks each one that it compiles.

It is run by path, so that it imports Vela and nothing of npu-sim.
"""

import json
import sys
from pathlib import Path

REFUSED, ACCEPTED = "refused", "accepted"


def main(sources: list[str], arguments: list[str]) -> None:
    from ethosu.vela.vela import main as vela

    for source in map(Path, sources):
        # The mark is made first, so that it also stands if Vela ends the whole process.
        mark = source.with_suffix(".verdict")
        mark.write_text(REFUSED)
        try:
            if vela([str(source), *arguments]) == 0:
                mark.write_text(ACCEPTED)
        except RuntimeError:
            continue


if __name__ == "__main__":
    main(*json.load(sys.stdin))
