cmake_minimum_required(VERSION 3.24)
project(tf_blocksparse LANGUAGES CXX)

option(TFBS_TENSORFLOW "Build the TensorFlow ops" ON)
option(TFBS_TESTS "Build the helpers of the test suite" OFF)
option(TFBS_PLAIN_BUILDS "Build other processors' int8 kernels in plain code, for tests" ${TFBS_TESTS})
set(TFBS_OUTPUT_DIR "${PROJECT_SOURCE_DIR}/python/tf_blocksparse"
    CACHE PATH "Where the libraries of the package go")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# C++20 changes Abseil's overloads, and the ops would no longer link against TensorFlow.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
add_compile_options(-Wall -Wextra -fno-semantic-interposition)
include_directories("${PROJECT_SOURCE_DIR}")

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# core, cpu and cuda. The ops and the binding share this library, and so one plan cache.
file(GLOB core_sources CONFIGURE_DEPENDS core/*.cc)
add_library(tf_blocksparse_kernels SHARED ${core_sources})
target_link_libraries(tf_blocksparse_kernels PUBLIC Threads::Threads)
# Each library is one translation unit, since its headers take longer to parse than its code.
set_target_properties(tf_blocksparse_kernels PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                      LIBRARY_OUTPUT_DIRECTORY "${TFBS_OUTPUT_DIR}")
include(cmake/cpu.cmake)
include(cmake/cuda.cmake)

execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_DIR OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native NO_EXTRAS python/binding/module.cc)
target_compile_options(_native PRIVATE -O1)
target_link_libraries(_native PRIVATE tf_blocksparse_kernels)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${TFBS_OUTPUT_DIR}")

if(TFBS_TENSORFLOW)
  include(cmake/tensorflow.cmake)
endif()
if(TFBS_TESTS)
  add_subdirectory(tests)
endif()
