# find_package(shmbridge) gives these targets:
#   shmbridge::shmbridge  the headers, for C and C++
#   shmbridge::fortran    the module, if the project has both C and Fortran.
#                         It takes a communicator if find_package(MPI) came first
if(NOT TARGET shmbridge::shmbridge)
  add_library(shmbridge::shmbridge INTERFACE IMPORTED GLOBAL)
  set_target_properties(shmbridge::shmbridge PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}")
endif()

# Compilers share no format for modules, so the project builds it.
if(CMAKE_C_COMPILER_LOADED AND CMAKE_Fortran_COMPILER_LOADED AND NOT TARGET shmbridge_fortran)
  add_library(shmbridge_fortran STATIC EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/shmbridge.f90"
                                                        "${CMAKE_CURRENT_LIST_DIR}/shmbridge_fortran.c")
  set_target_properties(shmbridge_fortran PROPERTIES POSITION_INDEPENDENT_CODE ON
                        Fortran_MODULE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/shmbridge_modules")
  target_include_directories(shmbridge_fortran PUBLIC "${CMAKE_CURRENT_BINARY_DIR}/shmbridge_modules")
  if(TARGET MPI::MPI_C)
    target_compile_definitions(shmbridge_fortran PRIVATE SHMB_MPI)
    target_link_libraries(shmbridge_fortran PRIVATE MPI::MPI_C)
  endif()
  add_library(shmbridge::fortran ALIAS shmbridge_fortran)
endif()
