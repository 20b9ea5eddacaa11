# Cortex-M55 with Helium, on bare metal.
set(KM_CPU_FLAGS "-mcpu=cortex-m55")
set(KM_BOARD mps3-an547)
set(KM_FLASH 0)
set(KM_FLASH_BYTES 512K)
set(KM_RAM 0x60000000)
set(KM_RAM_BYTES 64M)
include("${CMAKE_CURRENT_LIST_DIR}/cortex-m.cmake")
string(APPEND CMAKE_EXE_LINKER_FLAGS_INIT " -T \"${CMAKE_CURRENT_LIST_DIR}/an547.ld\" -Tpicolibc.ld")
