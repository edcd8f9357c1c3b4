"""Runs Arm's TOSA 1.0.2 conformance tests, which tosa-tools generates offline.

    python tools/conformance.py              # the integer suite and PRO-FP, generated once into build/
    python tools/conformance.py --sample     # up to 150 tests of each, chosen by --seed

Integer results must equal the reference model's, from `evaluate` and from the emulated `reference` NPU.
Float results are judged by tosa_verify. Exits 1 if an integer test fails, or over 1% of PRO-FP.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np

import npu_sim
from npu_sim.check.oracles.tosa_ref import tosa_tool
from npu_sim.formats.tosa.test_case import TosaTest, read_test

OFFICIAL_SEED = 42
SAMPLE_SIZE = 150
HUGE = "8192|6553"
"""Marks the tests of level 8K's largest kernels and extents, which take seconds each."""
Outputs = Mapping[str, np.ndarray]
ENGINES: dict[str, Callable[[npu_sim.Model, Outputs], Outputs]] = {
    "evaluate": npu_sim.evaluate,
    "emulator": lambda model, inputs: npu_sim.Emulator(model, "reference").run(inputs),
}


@dataclass(frozen=True)
class Suite:
    title: str
    options: str
    engines: tuple[str, ...]
    allowed_failures: float
    sampled_from: tuple[str, ...]
    """A sample takes one operator from each of these groups."""


SUITES = {
    "int": Suite(
        "PRO-INT with int16, int4, double rounding and control flow",
        "--profile tosa-pro-int "
        "--extension tosa-ext-int16 tosa-ext-int4 tosa-ext-doubleround tosa-ext-controlflow",
        ("evaluate", "emulator"),
        0,
        (
            "conv2d depthwise_conv2d transpose_conv2d",
            "avg_pool2d max_pool2d matmul",
            "rescale",
            "add sub mul intdiv table clamp cast negate arithmetic_right_shift logical_left_shift select",
            "concat pad slice tile transpose reverse gather scatter resize",
            "argmax reduce_max reduce_sum",
            "cond_if while_loop",
        ),
    ),
    "fp": Suite(
        "PRO-FP",
        "--profile tosa-pro-fp --lazy-data-generation",
        ("evaluate",),
        0.01,
        ("exp log rsqrt sigmoid tanh erf sin cos", "add mul pow maximum clamp", "matmul reduce_sum argmax"),
    ),
}


@dataclass
class Verdict:
    name: str
    is_negative: bool
    problems: dict[str, str] = field(default_factory=dict)
    seconds: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def timing(self, engine: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds.update({engine: time.perf_counter() - start})


def generate(suite: Suite, folder: Path, seed: int, operators: Sequence[str]) -> None:
    """Builds beside `folder` first, so that an interrupted run is never taken for a whole suite."""
    if folder.exists():
        return
    print(f"generating {suite.title} into {folder}", file=sys.stderr)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The generator starts its helpers by name.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        command = f"tosa_verif_conformance_generator --tosa-version 1.0.2 {suite.options} --seed {seed} "
        command += "--output-type binary -j 1 --build-directory build --output-directory tests"
        # Its configuration lists the ERROR_IF tests by the names that the official seed gives them.
        command += "" if seed == OFFICIAL_SEED else " --test-type positive"
        command += f" --operators {' '.join(operators)}" if operators else ""
        done = run(command.split(), cwd=scratch, env=os.environ | {"PATH": path})
        if done.returncode:
            sys.exit(f"the generator failed:\n{done.stdout}{done.stderr}")
        Path(scratch, "tests").rename(folder)


def run(command: Sequence[object], **options: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", **options
    )


def judge(engines: Sequence[str], description: Path) -> Verdict:
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", npu_sim.HazardWarning)
        folder = Path(shutil.copytree(description.parent, Path(scratch, "test")))
        test, details = read_test(folder / "desc.json"), json.loads(description.read_text())
        if not all(path.exists() for path in test.input_files.values()):
            write_lazy_inputs(details, folder)
        verdict = Verdict(description.parent.name, test.expected_failure)
        if not test.expected_failure:
            judge_positive(verdict, engines, test, details)
        elif problem := refusal_problem(test):
            verdict.problems = dict.fromkeys(engines, problem)
    for engine, problem in verdict.problems.items():
        print(f"FAILED {verdict.name} ({engine}): {problem}", flush=True)
    return verdict


def refusal_problem(test: TosaTest) -> str | None:
    try:
        npu_sim.load(test.model_path)
    except npu_sim.Error as error:
        is_illegal = isinstance(error, npu_sim.ModelError) and not isinstance(error, npu_sim.UnsupportedError)
        return None if is_illegal else f"not refused as illegal, but with {error!r}"
    return "the illegal graph was accepted"


def judge_positive(verdict: Verdict, engines: Sequence[str], test: TosaTest, details: dict) -> None:
    folder, inputs = test.model_path.parent, test.read_inputs()
    with verdict.timing("reference model"):
        done = run(
            [tosa_tool("tosa_reference_model"), "--test_desc=desc.json", "--precise_mode=1"], cwd=folder
        )
    if done.returncode:
        verdict.problems = dict.fromkeys(engines, f"the reference model failed: {done.stderr[:200]}")
        return
    for engine in engines:
        try:
            with verdict.timing(engine):
                outputs = ENGINES[engine](npu_sim.load(test.model_path), inputs)
            problem = output_problem(test, details, folder, outputs)
        except Exception as error:  # A crash is one test's failure, not the end of the run.
            problem = repr(error)
        if problem:
            verdict.problems[engine] = problem


def write_lazy_inputs(details: dict, folder: Path) -> None:
    from tosa_tools.generator.datagenerator import GenerateLibrary

    package = tosa_tool("tosa.fbs").parent.parent
    generator = GenerateLibrary(package / "tosa_reference_model" / "libtosa_reference_generate_lib.so")
    generator.set_config(details)
    generator.write_numpy_files(folder)


def output_problem(test: TosaTest, details: dict, folder: Path, outputs: Outputs) -> str | None:
    ours = test.write_outputs(outputs, folder / "ours")
    for name, file in test.output_files.items():
        found = outputs[name]
        if found.dtype.kind != "f" and details["meta"]["compliance"]["tensors"][name]["mode"] == "EXACT":
            wanted = np.load(folder / file)
            if found.dtype != wanted.dtype or not np.array_equal(found, wanted):
                return f"'{name}' differs from the reference model's"
            continue
        command = [tosa_tool("tosa_verify"), "--test_desc=desc.json", f"--ofm_name={name}"]
        command += [f"--imp_result_file={ours[name]}", f"--ref_result_file={file}"]
        if details["test_requirements"]["bounds_file_required"]:
            command.append(f"--bnd_result_file=bounds_{file}")
        done = run(command, cwd=folder)
        if done.returncode:
            return " ".join((done.stderr + done.stdout).split())[:300]
    return None


def report(suite: Suite, verdicts: Sequence[Verdict]) -> bool:
    """Prints the counts and times, and says whether the suite passed."""
    seconds = sum((verdict.seconds for verdict in verdicts), Counter())
    print(f"{suite.title}\n  {'':16}{'positive':>14}{'ERROR_IF':>14}{'seconds':>10}")
    for engine in suite.engines:
        counts = ""
        for is_negative in (False, True):
            tests = [verdict for verdict in verdicts if verdict.is_negative == is_negative]
            counts += f"{sum(engine not in test.problems for test in tests)}/{len(tests)}".rjust(14)
        print(f"  {engine:16}{counts}{seconds[engine]:10.1f}")
    print(f"  {'reference model':44}{seconds['reference model']:10.1f}")
    failed = sum(bool(verdict.problems) for verdict in verdicts)
    return bool(verdicts) and failed <= suite.allowed_failures * len(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--suite", choices=SUITES, action="append", help="default: both")
    parser.add_argument("--engine", choices=ENGINES, action="append", help="default: the suite's own")
    parser.add_argument("--seed", type=int, default=OFFICIAL_SEED, help="any other gives no ERROR_IF tests")
    parser.add_argument("--sample", action="store_true", help="generate and run only a few operators")
    parser.add_argument("--match", default="", help="run only the tests whose paths match this pattern")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--build", type=Path, default=Path("build/conformance"))
    arguments = parser.parse_args()
    passed = True
    for key in arguments.suite or SUITES:
        suite = replace(SUITES[key], engines=tuple(arguments.engine or SUITES[key].engines))
        groups = suite.sampled_from if arguments.sample else ()
        chooser = random.Random(arguments.seed)
        operators = [chooser.choice(group.split()) for group in groups]
        folder = arguments.build.resolve() / "-".join([key, str(arguments.seed), *operators])
        generate(suite, folder, arguments.seed, operators)
        tests = [
            path
            for path in sorted(folder.rglob("desc.json"))
            if re.search(arguments.match, path.parent.relative_to(folder).as_posix())
        ]
        if arguments.sample:
            quick = [path for path in tests if not re.search(HUGE, path.parent.name)]
            tests = chooser.sample(quick, min(len(quick), SAMPLE_SIZE))
        with Pool(arguments.jobs) as pool:
            passed &= report(suite, pool.map(partial(judge, suite.engines), tests, chunksize=8))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
