# The two live examples. With PLANT_BUG=1 the design rounds negative ties the wrong way, and both fail.
PYTHON ?= python3
BUILD ?= ../../../build/live

.PHONY: all cocotb dpi

all: cocotb dpi

cocotb:
	$(PYTHON) cocotb_bench.py $(BUILD)/cocotb $(if $(PLANT_BUG),--plant-bug)

dpi:
	$(PYTHON) -m npu_sim dpi --target reference --output-dir $(BUILD)/dpi
	verilator --binary -Wno-WIDTH --top-module dpi_bench --Mdir $(BUILD)/dpi/objects \
		$(if $(PLANT_BUG),-DPLANT_ROUNDING_BUG) $(BUILD)/dpi/npu_datapath_pkg.sv ../npu_unit.v lane.v dpi_bench.sv \
		$(abspath $(BUILD))/dpi/npu_datapath.c >/dev/null
	$(BUILD)/dpi/objects/Vdpi_bench
