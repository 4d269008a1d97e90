# Installed as PREFIX/share/cmake/shmbridge, where CMake looks if PREFIX/bin is on the PATH. The package has the rest.
execute_process(COMMAND "${CMAKE_CURRENT_LIST_DIR}/../../../bin/shmbridge" include-dir
                OUTPUT_VARIABLE shmbridge_INCLUDE_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
include("${shmbridge_INCLUDE_DIR}/shmbridgeConfig.cmake")
