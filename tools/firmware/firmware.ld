/* `flash` and `ram` come from the command line. Nothing sets up variables, so there must be none. */
ENTRY(reset)
SECTIONS {
  .text flash : { KEEP(*(.vectors)) *(.text*) *(.rodata*) }
  .data ram : { *(.data*) *(.bss*) }
  ASSERT(SIZEOF(.data) == 0, "the firmware has variables")
  stack_top = ram + 0x10000;
  free_memory = stack_top;
}
