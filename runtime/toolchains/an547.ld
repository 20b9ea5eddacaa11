/* QEMU's Cortex-M55 board has 512 KiB for code, so weights go into its 8 MiB of QSPI flash. */
PHDRS { weights PT_LOAD; }
MEMORY { qspi (r) : ORIGIN = 0x28000000, LENGTH = 8M }
SECTIONS { .weights : { *(.rodata.*_weights) } >qspi :weights }
