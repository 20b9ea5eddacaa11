# Cortex-M4 with its floating-point unit, on bare metal.
set(KM_CPU_FLAGS "-mcpu=cortex-m4")
set(KM_BOARD mps2-an386)
set(KM_FLASH 0)
set(KM_FLASH_BYTES 4M)
set(KM_RAM 0x21000000)
set(KM_RAM_BYTES 16M)
include("${CMAKE_CURRENT_LIST_DIR}/cortex-m.cmake")
