# cmake -S examples/gray-scott -B build/cmake && cmake --build build/cmake
cmake_minimum_required(VERSION 3.18)
project(gray_scott C Fortran)
find_package(MPI REQUIRED COMPONENTS C)
find_package(shmbridge REQUIRED)

add_executable(gray-scott gray_scott.c)
target_link_libraries(gray-scott shmbridge::shmbridge MPI::MPI_C)

add_executable(gray-scott-fortran gray_scott.f90)
target_link_libraries(gray-scott-fortran shmbridge::fortran)
