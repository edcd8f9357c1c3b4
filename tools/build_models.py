"""Writes the examples in models/, or in the folder given: python -m tools.build_models [FOLDER]"""

import sys
from pathlib import Path

from tools.examples import onnx_example, projection, tflite_example, tosa_examples


def build(folder: Path) -> None:
    for builder in (tosa_examples, tflite_example, onnx_example, projection):
        builder.write(folder)


if __name__ == "__main__":
    build(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parent.parent / "models")
