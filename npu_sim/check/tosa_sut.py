"""npu-sim as a system under test for Arm's TOSA test runner.

    tosa_verif_run_tests -r -t TESTS --sut-module npu_sim.check.tosa_sut

Tests run through `evaluate`, or on a target with `--sut-module-args npu_sim.check.tosa_sut:target=NAME`.
"""

from pathlib import Path
from typing import Any

from npu_sim.errors import Error, ModelError, UnpredictableError, UnsupportedError
from npu_sim.extras import import_extra
from npu_sim.formats.tosa.test_case import read_test
from npu_sim.model import evaluate, load

_Runner: Any = import_extra("tosa_tools.runner.tosa_test_runner", "tosa").TosaTestRunner


class TosaSUTRunner(_Runner):
    def runTestGraph(self) -> tuple[int, str | None]:
        outcome = _Runner.TosaGraphResult
        try:
            self._run()
        except UnpredictableError as error:
            return outcome.TOSA_UNPREDICTABLE, str(error)
        except Error as error:
            is_illegal = isinstance(error, ModelError) and not isinstance(error, UnsupportedError)
            return outcome.TOSA_ERROR if is_illegal else outcome.OTHER_ERROR, str(error)
        return outcome.TOSA_VALID, None

    def _run(self) -> None:
        test = read_test(Path(self.descFile))
        model = load(test.model_path)
        outputs = evaluate(model, test.read_inputs())
        test.write_outputs(outputs, self.testDirPath)
