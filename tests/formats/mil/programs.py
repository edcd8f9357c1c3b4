"""MIL programs for tests: packages built by coremltools, and compiled bundles written as text."""

import contextlib
import io
import logging
import warnings
from unittest import mock

import numpy as np

from tests.support import package


def coremltools():
    package("coremltools")
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    import coremltools

    return coremltools


def save_package(path, specs, body, opset="iOS18", **options):
    """`specs` has an example array or a spec for each input; `body` takes the builder and the inputs."""
    ct = coremltools()
    from coremltools.converters.mil import Builder as mb
    from coremltools.converters.mil.mil import Function, Program, types

    def spec(given):
        if not isinstance(given, np.ndarray):
            return given
        return mb.placeholder(given.shape, dtype=types.numpy_type_to_builtin_type(given.dtype))

    program, target = Program(), getattr(ct.target, opset)
    with Function({name: spec(given) for name, given in specs.items()}, opset_version=target) as function:
        results = body(mb, *function.inputs.values())
        function.set_outputs(list(results) if isinstance(results, list | tuple) else [results])
    program.add_function("main", function)
    options = {"pass_pipeline": ct.PassPipeline.EMPTY, "compute_precision": ct.precision.FLOAT32} | options
    # A conversion collects garbage several times, which takes far longer than its work.
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()), mock.patch("gc.collect"):
        warnings.simplefilter("ignore")
        ct.convert(program, minimum_deployment_target=target, skip_model_load=True, **options).save(str(path))
    return path


def inferred(body, arrays, opset="iOS18"):
    """What coremltools' own NumPy code makes of `body` when its inputs are constants."""
    ct = coremltools()
    from coremltools.converters.mil import Builder as mb
    from coremltools.converters.mil.mil import Function

    with Function({}, opset_version=getattr(ct.target, opset)):
        results = body(mb, *(mb.const(val=array.copy()) for array in arrays))
    results = results if isinstance(results, list | tuple) else [results]
    return [np.asarray(r.op.materialized_val_inference() if r.val is None else r.val) for r in results]


def save_text(folder, inputs, statements):
    bundle = folder / "test.mlmodelc"
    bundle.mkdir(exist_ok=True)
    text = f"program(1.3)\n{{\nfunc main<ios18>({inputs}) {{\n{statements}\n}} -> (y);\n}}\n"
    (bundle / "model.mil").write_text(text)
    return bundle


def sqnr_db(wanted, found):
    wanted, found = np.asarray(wanted, np.float64), np.asarray(found, np.float64)
    return 10 * np.log10(np.sum(wanted**2) / max(np.sum((found - wanted) ** 2), 1e-300))
