# Cortex-M7 on bare metal. Every M7 with a floating-point unit has single precision.
set(KM_CPU_FLAGS "-mcpu=cortex-m7 -mfpu=fpv5-sp-d16")
set(KM_BOARD mps2-an500)
set(KM_FLASH 0)
set(KM_FLASH_BYTES 4M)
set(KM_RAM 0x60000000)
set(KM_RAM_BYTES 16M)
include("${CMAKE_CURRENT_LIST_DIR}/cortex-m.cmake")
