"""npu-sim as a system under test for Arm's TOSA test runner.

    tosa_verif_run_tests -r -t TESTS --sut-module npu_sim.check.tosa_sut

Tests run through `evaluate`, or on a target with `--sut-module-args npu_sim.check.tosa_sut:target=NAME`.
"""

from pathlib import Path
from typing import Any

from npu_sim.emulator import Emulator
from npu_sim.errors import Error, InputError, ModelError, UnpredictableError, UnsupportedError
from npu_sim.extras import import_extra
from npu_sim.formats.tosa.test_case import read_test
from npu_sim.formats.values import bind_inputs
from npu_sim.ir import Context, Hazard
from npu_sim.ir.ops.interpreter import run_graph
from npu_sim.model import load

_Runner: Any = import_extra("tosa_tools.runner.tosa_test_runner", "tosa").TosaTestRunner


class TosaSUTRunner(_Runner):
    def runTestGraph(self) -> tuple[int, str | None]:
        outcome = _Runner.TosaGraphResult
        try:
            broken = [str(hazard) for hazard in self._run() if hazard.unpredictable]
        except UnpredictableError as error:
            broken = [str(error)]
        except Error as error:
            is_illegal = isinstance(error, ModelError) and not isinstance(error, UnsupportedError)
            return outcome.TOSA_ERROR if is_illegal else outcome.OTHER_ERROR, str(error)
        return (outcome.TOSA_UNPREDICTABLE, "\n".join(broken)) if broken else (outcome.TOSA_VALID, None)

    def _run(self) -> list[Hazard]:
        target, test = self._target(), read_test(Path(self.descFile))
        model = load(test.model_path)
        inputs = test.read_inputs(model.graph)
        if target:
            emulator = Emulator(model, target)
            outputs, hazards = emulator.run(inputs), emulator.hazards
        else:
            context = Context()
            results = run_graph(model.graph, bind_inputs(model.graph, inputs), context)
            outputs, hazards = model.named_outputs(results), context.hazards
        test.write_outputs(outputs, self.testDirPath)
        return hazards

    def _target(self) -> str | None:
        for argument in self.runnerArgs:
            if not argument.startswith("target="):
                raise InputError(f"the only argument is target=NAME, not '{argument}'")
        return self.runnerArgs[-1].removeprefix("target=") if self.runnerArgs else None
