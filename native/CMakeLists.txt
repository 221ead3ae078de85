cmake_minimum_required(VERSION 3.18)
project(kvtier LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE
  host_copy.cpp layout.cpp mapping.cpp module.cpp numa.cpp overlap.cpp plan.cpp)
# NVRTC compiles the kernel on the machine that has the GPU, so the module carries its source.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS piece.h kernel.cu)
file(READ piece.h PIECE_SOURCE)
file(READ kernel.cu KERNEL_SOURCE)
file(CONFIGURE OUTPUT kernel_source.inc
  CONTENT "R\"cuda(@PIECE_SOURCE@@KERNEL_SOURCE@)cuda\"" @ONLY)
target_include_directories(_native PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION kvtier)

include(${CMAKE_CURRENT_LIST_DIR}/planes.cmake OPTIONAL)
include(${CMAKE_CURRENT_LIST_DIR}/sockets/sockets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/disk/disk.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/pages/pages.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/index/index.cmake)

nanobind_add_module(_filter NOMINSIZE filter.cpp)
target_compile_options(_filter PRIVATE -Wall -Wextra)
install(TARGETS _filter LIBRARY DESTINATION kvtier)
