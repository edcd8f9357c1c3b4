#include "ethosu_port.h"

#include <string.h>

#include NPU_DEVICE_HEADER
#include "ethosu_driver.h"
#include "pmu_ethosu.h"

#ifndef NPU_SECURE
#define NPU_SECURE 1
#endif
#ifndef NPU_PRIVILEGED
#define NPU_PRIVILEGED 1
#endif
#ifndef NPU_CACHE_BYTES
#define NPU_CACHE_BYTES 0
#endif

#if NPU_CACHE_BYTES
#ifdef NPU_CACHE_SECTION
__attribute__((section(NPU_CACHE_SECTION)))
#endif
__attribute__((aligned(32))) static uint8_t fast_memory[NPU_CACHE_BYTES];
#else
static uint8_t *const fast_memory = NULL;
#endif

/* A U55 or U65 counts four events at once. */
#define EVENT_COUNT 4
#define EVENT_MASK ((1u << EVENT_COUNT) - 1)

static const struct {
    const char *name;
    enum ethosu_pmu_event_type type;
} events[EVENT_COUNT] = {
    {"npu_active", ETHOSU_PMU_NPU_ACTIVE},
#ifdef ETHOSU85
    {"sram_read_beats", ETHOSU_PMU_SRAM_RD_DATA_BEAT_RECEIVED},
    {"sram_write_beats", ETHOSU_PMU_SRAM_WR_DATA_BEAT_WRITTEN},
    {"ext_read_beats", ETHOSU_PMU_EXT_RD_DATA_BEAT_RECEIVED},
#else
    {"axi0_read_beats", ETHOSU_PMU_AXI0_RD_DATA_BEAT_RECEIVED},
    {"axi0_write_beats", ETHOSU_PMU_AXI0_WR_DATA_BEAT_WRITTEN},
    {"axi1_read_beats", ETHOSU_PMU_AXI1_RD_DATA_BEAT_RECEIVED},
#endif
};

static struct ethosu_driver driver;
static uint64_t totals[EVENT_COUNT];
static uint32_t overflowed; /* A bit for each event whose 32-bit counter wrapped. */

/* The NPU does not see the CPU's data cache. Before a job the inputs must reach memory, and after it the lines
 * that the CPU prefetched meanwhile must go. Doing the whole cache is quicker than an arena's addresses, and
 * cleaning as well loses no other data. The driver's own cache hooks are not used, because their arguments
 * differ between its releases. */
static void synchronise_cache(void) {
#if defined(__DCACHE_PRESENT) && __DCACHE_PRESENT
    if (SCB->CCR & SCB_CCR_DC_Msk) SCB_CleanInvalidateDCache();
#endif
    __DSB();
}

static void on_interrupt(void) { ethosu_irq_handler(&driver); }

bool ethosu_port_start(void) {
    if (ethosu_init(&driver, (void *)(NPU_BASE), fast_memory, NPU_CACHE_BYTES, NPU_SECURE, NPU_PRIVILEGED))
        return false;
    NVIC_SetVector((IRQn_Type)(NPU_IRQ), (uint32_t)on_interrupt);
    synchronise_cache(); /* The vector table may be cached too. */
#if defined(__ICACHE_PRESENT) && __ICACHE_PRESENT
    SCB_InvalidateICache();
#endif
    NVIC_EnableIRQ((IRQn_Type)(NPU_IRQ));
    return true;
}

/* The driver calls these two around each command stream. It may reset the NPU between streams, so the
 * counters are set up each time. */
void ethosu_inference_begin(struct ethosu_driver *npu, void *user_arg) {
    (void)user_arg;
    synchronise_cache();
    ETHOSU_PMU_Enable(npu);
    for (uint32_t i = 0; i < EVENT_COUNT; i++) ETHOSU_PMU_Set_EVTYPER(npu, i, events[i].type);
    ETHOSU_PMU_EVCNTR_ALL_Reset(npu);
    ETHOSU_PMU_Set_CNTR_OVS(npu, EVENT_MASK); /* This clears the overflow flags. */
    ETHOSU_PMU_CNTR_Enable(npu, EVENT_MASK);
}

void ethosu_inference_end(struct ethosu_driver *npu, void *user_arg) {
    (void)user_arg;
    ETHOSU_PMU_CNTR_Disable(npu, EVENT_MASK);
    for (uint32_t i = 0; i < EVENT_COUNT; i++) totals[i] += ETHOSU_PMU_Get_EVCNTR(npu, i);
    overflowed |= ETHOSU_PMU_Get_CNTR_OVS(npu);
    ETHOSU_PMU_Disable(npu);
    synchronise_cache();
}

void ethosu_port_clear_counters(void) {
    memset(totals, 0, sizeof totals);
    overflowed = 0;
}

/* A counter that wrapped is left out. */
const char *ethosu_port_counter(uint32_t index, uint64_t *value) {
    for (uint32_t i = 0; i < EVENT_COUNT; i++) {
        if (!(overflowed >> i & 1) && index-- == 0) {
            *value = totals[i];
            return events[i].name;
        }
    }
    return NULL;
}
