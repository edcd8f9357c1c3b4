"""python -m tools.fuzz [SUBJECT...] [--trials N | --guided SECONDS]. Exit 1 if anything gave a fault."""

import argparse
import multiprocessing
import os
import sys
from pathlib import Path

# Each thread of the linear algebra library would reserve its share of the capped address space.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tools.fuzz import guided, seeded
from tools.fuzz.subjects import SUBJECTS, samples_of


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.fuzz", description=__doc__)
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help=f"of {', '.join(SUBJECTS)}")
    parser.add_argument("--trials", type=int, default=400, help="damaged files for each subject")
    parser.add_argument("--guided", type=int, metavar="SECONDS", help="run atheris on each subject instead")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--largest", type=int, default=1 << 17, metavar="BYTES", help="of the samples used")
    parser.add_argument("--output-dir", type=Path, default=Path("build/fuzz"), help="for what gave a fault")
    arguments = parser.parse_args()
    if unknown := set(arguments.subjects) - set(SUBJECTS):
        parser.error(f"no such subject: {', '.join(unknown)}")
    failed = False
    for subject in arguments.subjects or SUBJECTS:
        process = multiprocessing.get_context("fork").Process(target=_fuzz, args=(subject, arguments))
        process.start()
        process.join()
        failed |= process.exitcode != 0
    sys.exit(failed)


def _fuzz(subject: str, arguments: argparse.Namespace) -> None:
    folder = arguments.output_dir / subject
    samples = samples_of(subject, folder / "samples", arguments.largest)
    if not samples:
        print(f"{subject}: skipped, as it has no sample of at most {arguments.largest:,} bytes here")
        return
    if arguments.guided:
        print(f"{subject}:", flush=True)
        guided.run(samples, arguments.guided, arguments.seed, folder)
    tally = seeded.run(samples, arguments.trials, arguments.seed, folder)
    counts = "{accepted} accepted, {refused} refused ({out of memory} out of memory), {faults} faults"
    counts = counts.format_map(tally.outcomes)
    print(f"{subject}: {len(samples)} samples; {counts}; slowest {tally.slowest_seconds:.1f} s")
    for fault, path in tally.faults.items():
        print(f"  {fault}: {path}")
    sys.exit(bool(tally.faults))


main()
