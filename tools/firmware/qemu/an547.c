#include "an547.h"

#include <string.h>

#define CLOCK_MHZ 32u
#define BAUD 115200u
#define TICK_MICROSECONDS 500000u /* SysTick's 24 bits hold little more. */

#define UART0 ((volatile struct { uint32_t data, state, control, interrupts, divider; } *)0x59303000)
#define UART_TRANSMIT_FULL 1u
#define UART_RECEIVE_FULL 2u
#define UART_BOTH_WAYS_AND_RECEIVE_INTERRUPT 11u
#define UART_RECEIVED 2u
#define UART_IRQ 33

#define NVIC_ENABLE ((volatile uint32_t *)0xE000E100)

#define SYSTICK ((volatile struct { uint32_t control, reload, current; } *)0xE000E010)
#define SYSTICK_INTERRUPTS_ON_CPU_CLOCK 7u

extern char data_image[], data_start[], data_end[], zeroed_start[], zeroed_end[], stack_top[];
int main(void);

static volatile uint32_t ticks;

void board_write(const char *text, size_t length) {
    for (size_t i = 0; i < length; i++) {
        while (UART0->state & UART_TRANSMIT_FULL) {}
        UART0->data = (uint8_t)text[i];
    }
}

/* Sleeps, since polling would keep QEMU busy. A masked interrupt still ends WFI, so none is missed. */
char board_read(void) {
    while (!(UART0->state & UART_RECEIVE_FULL)) {
        __asm__ volatile("cpsid i" ::: "memory");
        if (!(UART0->state & UART_RECEIVE_FULL)) __asm__ volatile("wfi");
        __asm__ volatile("cpsie i" ::: "memory");
    }
    return (char)UART0->data;
}

uint32_t board_microseconds(void) {
    uint32_t whole, cycles;
    do {
        whole = ticks;
        cycles = SYSTICK->reload - SYSTICK->current;
    } while (whole != ticks);
    return whole * TICK_MICROSECONDS + cycles / CLOCK_MHZ;
}

static void on_tick(void) { ticks++; }

static void on_receive(void) { UART0->interrupts = UART_RECEIVED; }

static void on_fault(void) {
    for (;;) {}
}

void on_reset(void) {
    memcpy(data_start, data_image, (size_t)(data_end - data_start));
    memset(zeroed_start, 0, (size_t)(zeroed_end - zeroed_start));
    UART0->divider = CLOCK_MHZ * 1000000u / BAUD;
    UART0->control = UART_BOTH_WAYS_AND_RECEIVE_INTERRUPT;
    NVIC_ENABLE[UART_IRQ / 32] = 1u << UART_IRQ % 32;
    SYSTICK->reload = TICK_MICROSECONDS * CLOCK_MHZ - 1;
    SYSTICK->current = 0;
    SYSTICK->control = SYSTICK_INTERRUPTS_ON_CPU_CLOCK;
    main();
}

/* Handlers by exception number less one: reset, NMI, hard fault, SysTick at 15, interrupts from 16. */
__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*handlers[16 + UART_IRQ])(void);
} vectors = {stack_top, {on_reset, on_fault, on_fault, [14] = on_tick, [15 + UART_IRQ] = on_receive}};
