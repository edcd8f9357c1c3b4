/* The weights exceed the 512 KiB of code memory, so all constants go to the SRAM. */
MEMORY {
    ITCM (rx) : ORIGIN = 0x00000000, LENGTH = 512K
    DTCM (rw) : ORIGIN = 0x20000000, LENGTH = 512K
    SRAM (r)  : ORIGIN = 0x21000000, LENGTH = 4M
}

ENTRY(on_reset)

SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) } > ITCM
    .ARM.exidx : { *(.ARM.exidx*) } > ITCM
    .rodata : { *(.rodata*) } > SRAM
    .data : { data_start = .; *(.data*) data_end = .; } > DTCM AT > ITCM
    .bss (NOLOAD) : { zeroed_start = .; *(.bss*) *(COMMON) zeroed_end = .; } > DTCM
    data_image = LOADADDR(.data);
    stack_top = ORIGIN(DTCM) + LENGTH(DTCM);
}
