# `make check` builds Cortex-M55 firmware for the quantised projection model, boots it in QEMU and compares it
# with the emulator through a serial device. It then does the same with one weight changed, which must fail.
# Debian: qemu-system-arm gcc-arm-none-eabi libnewlib-arm-none-eabi.
ROOT := $(abspath ../..)
PYTHON ?= $(ROOT)/.venv/bin/python
BUILD ?= $(ROOT)/build/firmware
CROSS ?= arm-none-eabi-

MODEL := $(BUILD)/projection_int8.tosa
SOURCES := agent/npu_agent.c qemu/an547.c qemu/kernels.c qemu/main.c
FLAGS := -mcpu=cortex-m55 -mthumb -mfloat-abi=soft -O2 -std=c99 -Wall -Wextra -Werror \
	-nostartfiles --specs=nano.specs -T qemu/an547.ld -Iagent -Iqemu

.PHONY: check all
.SECONDARY:
.DELETE_ON_ERROR:

check: all
	$(PYTHON) qemu/boot_and_check.py $(BUILD)/good/firmware.elf $(MODEL) --expect 0
	$(PYTHON) qemu/boot_and_check.py $(BUILD)/changed/firmware.elf $(MODEL) --expect 1

all: $(BUILD)/good/firmware.elf $(BUILD)/changed/firmware.elf

$(BUILD)/%/firmware.elf: $(BUILD)/%/model.h $(SOURCES) $(wildcard */*.h) qemu/an547.ld
	$(CROSS)gcc $(FLAGS) -I$(@D) $(SOURCES) -o $@

$(BUILD)/good/model.h $(BUILD)/changed/model.h &: qemu/export_model.py $(ROOT)/models/projection.mlmodelc/model.mil
	$(PYTHON) qemu/export_model.py $(ROOT)/models/projection.mlmodelc $(MODEL)
