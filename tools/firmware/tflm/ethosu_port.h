/* Connects Arm's Ethos-U core driver to the agent: set-up, cache maintenance and the NPU's counters.
 *
 * Build ethosu_port.c with the driver, and define for all files:
 *   ETHOSU55, ETHOSU65 or ETHOSU85   as the driver wants
 *   NPU_DEVICE_HEADER                the chip's CMSIS header, in quotes
 *   NPU_BASE, NPU_IRQ                the NPU's registers and interrupt, as that header names them
 * and if they differ from the defaults:
 *   NPU_SECURE, NPU_PRIVILEGED       1; the state in which the CPU calls the driver
 *   NPU_CACHE_BYTES                  0; Vela's arena_cache_size, for the memory mode Dedicated_Sram
 *   NPU_CACHE_SECTION                the linker's section for that SRAM, in quotes
 *
 * The NPU must reach the arena and the model. Where it sees them at other addresses than the CPU does, the
 * board's project supplies the driver's ethosu_address_remap. The driver takes its semaphores from malloc.
 */
#ifndef ETHOSU_PORT_H
#define ETHOSU_PORT_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Call it once the NPU has power and a clock. The vector table must be in RAM. False if the driver fails. */
bool ethosu_port_start(void);

/* The counters add up over a model's command streams, so clear them before each inference. */
void ethosu_port_clear_counters(void);

/* The agent's `counter` hook. */
const char *ethosu_port_counter(uint32_t index, uint64_t *value);

#ifdef __cplusplus
}
#endif

#endif
