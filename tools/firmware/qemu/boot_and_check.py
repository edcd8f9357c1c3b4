"""Boots firmware in QEMU, runs `npu-sim board check` on its serial device, and requires an exit status."""

import argparse
import re
import subprocess
import sys

QEMU = ["qemu-system-arm", "-M", "mps3-an547", "-display", "none", "-monitor", "none", "-nic", "none"]


def check(firmware: str, model: str) -> subprocess.CompletedProcess[str]:
    command = [*QEMU, "-serial", "pty", "-kernel", firmware]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as qemu:
        try:
            announcement = qemu.stdout.readline()
            device = re.search(r"/dev/\S+", announcement)
            if not device:
                raise SystemExit(f"QEMU opened no serial device: {announcement}")
            arguments = ["board", "check", model, "--port", device[0], "--samples", "3"]
            print("npu-sim", *arguments, flush=True)
            return subprocess.run(
                [sys.executable, "-m", "npu_sim", *arguments], stdout=subprocess.PIPE, text=True
            )
        finally:
            qemu.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("firmware")
    parser.add_argument("model")
    parser.add_argument("--expect", type=int, choices=(0, 1), default=0, help="0: a match; 1: a mismatch")
    arguments = parser.parse_args()
    finished = check(arguments.firmware, arguments.model)
    print(finished.stdout)
    # Python exits with 1 when it crashes too, so the verdict itself must be there.
    verdict = "MISMATCH" if arguments.expect else "bit for bit"
    if finished.returncode != arguments.expect or verdict not in finished.stdout:
        raise SystemExit(
            f"expected exit {arguments.expect} and '{verdict}', but got exit {finished.returncode}"
        )
    print(f"Exit {finished.returncode}, as it should be.\n")


if __name__ == "__main__":
    main()
