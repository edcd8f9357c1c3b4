# Every target sets up what it needs in .venv, so a fresh machine needs only Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
TFLITE_RUNTIME := build/tflite-runtime
OLD_VELA := build/vela-5.0.0
VELA_3 := build/vela-3.9.0
ZIGZAG := build/zigzag
EXPORTER := build/published

.PHONY: demo test test-long test-lowest test-accuracy lint models conformance firmware rtl live accuracy benchmark fuzz published published-accuracy

demo: $(VENV)/.base
	$(BIN)/npu-sim run models/ds_cnn.tosa --target ethos-u55-128 --output-dir build/demo
	$(BIN)/npu-sim estimate models/ds_cnn.tosa --target ethos-u55-128
	$(BIN)/npu-sim check models/tiny_cnn_int8.tflite --against litert-reference --arithmetic litert-reference
	$(BIN)/npu-sim check models/tiny_cnn_qdq.onnx --against onnxruntime --tolerance 1 --layers-only

test: $(VENV)/.dev
	$(BIN)/python -m npu_sim.kernels
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 $(PYTEST_ARGS)

test-long: $(VENV)/.dev $(TFLITE_RUNTIME)/.ready $(OLD_VELA)/.ready $(VELA_3)/.ready $(ZIGZAG)/.ready
	NPU_SIM_VELA_3_9_PYTHON=$(abspath $(VELA_3))/bin/python \
	NPU_SIM_VELA_5_0_PYTHON=$(abspath $(OLD_VELA))/bin/python \
	NPU_SIM_TFLITE_RUNTIME_PYTHON=$(abspath $(TFLITE_RUNTIME))/bin/python \
		$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m long $(PYTEST_ARGS)

# The README's errors in cycles, from the kept constants. It compiles the measured networks but fits nothing.
test-accuracy: $(VENV)/.dev $(OLD_VELA)/.ready
	$(BIN)/pytest -m long -k sample tests/machine/timing/test_accuracy.py tests/machine/timing/test_silicon.py $(PYTEST_ARGS)

# The lower bounds of pyproject.toml, installed together.
test-lowest:
	$(PYTHON) -m venv --clear build/lowest
	build/lowest/bin/pip install --quiet uv
	build/lowest/bin/uv pip install --quiet --python build/lowest/bin/python --resolution lowest-direct --editable .
	$(MAKE) demo VENV=build/lowest --old-file=build/lowest/.base

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

models: $(VENV)/.dev
	$(BIN)/python -m tools.build_models

conformance: $(VENV)/.dev
	$(BIN)/python tools/conformance.py $(ARGS)

firmware: $(VENV)/.base
	$(MAKE) -C tools/firmware check PYTHON=$(BIN)/python

rtl: $(VENV)/.base
	$(BIN)/npu-sim vectors models/tiny_cnn_int8.tflite --stimulus ties --format hex --output-dir build/rtl
	$(BIN)/python tools/rtl/simulate.py build/rtl
	$(BIN)/npu-sim check models/tiny_cnn_int8.tflite --against build/rtl

live: $(VENV)/.dev
	$(MAKE) -C tools/rtl/live PYTHON=$(BIN)/python

accuracy: $(VENV)/.dev
	$(BIN)/python tools/fit_timing.py $(ARGS)
	$(BIN)/python tools/fit_chips.py $(filter --write,$(ARGS))
	$(BIN)/python tools/fit_host.py $(filter --write,$(ARGS))

# The transformer is timed once `make published` has fetched it.
SUITES = graphs vela stateful float $(if $(wildcard build/models/minilm_test.npz),transformer)
benchmark: $(VENV)/.dev
	$(BIN)/python tools/benchmark.py $(or $(ARGS),$(SUITES:%=--suite %))
	$(BIN)/python tools/planning_benchmark.py

# Needs the network. It writes four published models and their samples to build/models.
published: $(EXPORTER)/.ready
	$(EXPORTER)/bin/python tools/published_models.py build/models $(ARGS)

# Quantises the transformers that `make published` wrote, and checks them on held-out samples.
published-accuracy: $(VENV)/.dev
	$(BIN)/python tools/quantization_accuracy.py build/models $(ARGS)

fuzz: $(VENV)/.dev
	$(BIN)/pip install --quiet --editable ".[fuzz]"
	$(BIN)/python -m npu_sim.kernels
	$(BIN)/python -m tools.fuzz $(ARGS)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(VENV)/bin/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/bin/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.base

# tflite-runtime 2.14 fails under NumPy 2, so it gets an environment of its own.
$(TFLITE_RUNTIME)/.ready:
	$(PYTHON) -m venv $(TFLITE_RUNTIME)
	$(TFLITE_RUNTIME)/bin/pip install --quiet "tflite-runtime==2.14.0" "numpy<2"
	touch $@

$(OLD_VELA)/.ready:
	$(PYTHON) -m venv $(OLD_VELA)
	$(OLD_VELA)/bin/pip install --quiet "ethos-u-vela==5.0.0"
	touch $@

# Vela 3.9 needs NumPy 1.
$(VELA_3)/.ready:
	$(PYTHON) -m venv $(VELA_3)
	$(VELA_3)/bin/pip install --quiet "ethos-u-vela==3.9.0" "numpy<2"
	touch $@

$(ZIGZAG)/.ready:
	$(PYTHON) -m venv $(ZIGZAG)
	$(ZIGZAG)/bin/pip install --quiet "zigzag-dse==3.10.0"
	touch $@

# torch is pinned and comes first, so that no other package chooses its build.
$(EXPORTER)/.ready:
	$(PYTHON) -m venv $(EXPORTER)
	$(EXPORTER)/bin/pip install --quiet "torch==2.13.0"
	$(EXPORTER)/bin/pip install --quiet "torch==2.13.0" "transformers==4.57.6" onnx scikit-image "piper-tts>=1.3"
	touch $@
