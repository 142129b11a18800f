# core and cpu, cross-compiled for AArch64 into a program that the kernel checks can drive.
cmake_minimum_required(VERSION 3.24)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
project(tf_blocksparse_arm LANGUAGES CXX)

set(root "${PROJECT_SOURCE_DIR}/../..")
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-O1 -Wall -Wextra)
include_directories("${root}")

# It has the library's name because cpu.cmake adds to that target.
file(GLOB core_sources CONFIGURE_DEPENDS "${root}/core/*.cc")
add_executable(tf_blocksparse_kernels runner.cc ${core_sources})
set_target_properties(tf_blocksparse_kernels PROPERTIES OUTPUT_NAME runner
                      UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(runner.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_options(tf_blocksparse_kernels PRIVATE -static -pthread)
include("${root}/cmake/cpu.cmake")
