/* The serial port and the clock of Arm's Corstone-300 on the MPS3 board, as QEMU's mps3-an547 has them. */
#ifndef AN547_H
#define AN547_H

#include <stddef.h>
#include <stdint.h>

void board_write(const char *text, size_t length);
char board_read(void);
uint32_t board_microseconds(void);

#endif
