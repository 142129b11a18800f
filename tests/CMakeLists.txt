# The stand-in libcuda.so.1, with the kernels compiled for its emulator. None of it ships.
set(TFBS_STAND_IN_DIR "${PROJECT_SOURCE_DIR}/build/stand_in" CACHE PATH "Where the stand-in goes")

file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/simt/*.cc emulator/driver/*.cc)
file(GLOB emulated_kernels CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/cuda/kernels/*.cu" emulator/*.cu)
add_library(stand_in SHARED ${emulator_sources} ${emulated_kernels})
target_include_directories(stand_in BEFORE PRIVATE emulator/include)
# A fortified longjmp refuses to leave a fiber's stack, and a shadow stack to switch to one.
target_compile_options(stand_in PRIVATE -fno-strict-aliasing -U_FORTIFY_SOURCE -fcf-protection=none)
if(CMAKE_CXX_FLAGS MATCHES "sanitize=address")
  # ASan cannot follow a switch between the stacks of fibers.
  target_compile_options(stand_in PRIVATE --param=asan-stack=0)
endif()
target_link_libraries(stand_in PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(stand_in PRIVATE -Wl,--no-undefined)
set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 CXX_VISIBILITY_PRESET hidden
                      LIBRARY_OUTPUT_DIRECTORY "${TFBS_STAND_IN_DIR}")

set(kernel_options -O1 -fsanitize=alignment -fno-sanitize-recover=alignment -Wno-unknown-pragmas
                   -Wno-sign-compare -Wno-maybe-uninitialized -Wno-missing-field-initializers)
# A GPU's compiler fuses a * b + c. GCC does so only among its expensive optimisations.
list(APPEND kernel_options -ffp-contract=fast)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND kernel_options -fexpensive-optimizations --param=avoid-fma-max-bits=0)
endif()
if(avx2_flags)
  list(APPEND kernel_options -mfma)
endif()
foreach(source IN LISTS emulated_kernels)
  # Modules are never linked together on a GPU, so here each gets a namespace of its own.
  get_filename_component(module "${source}" NAME_WE)
  set_source_files_properties("${source}" PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${kernel_options}"
                              COMPILE_DEFINITIONS "cuda=cuda_${module}")
endforeach()

if(TFBS_TENSORFLOW)
  # TensorFlow lists no GPU unless all of these open.
  foreach(library cudart.so.12 nvidia-ml.so.1 cublas.so.12 cublasLt.so.12 cufft.so.11
                  cusolver.so.11 cusparse.so.12 cudnn.so.9)
    file(MAKE_DIRECTORY "${TFBS_STAND_IN_DIR}")
    file(CREATE_LINK libcuda.so.1 "${TFBS_STAND_IN_DIR}/lib${library}" SYMBOLIC)
  endforeach()
  add_library(host_kernels MODULE emulator/host_kernels.cc)
  target_compile_options(host_kernels PRIVATE -O0)
  target_link_libraries(host_kernels PRIVATE tfbs_tensorflow)
  set_target_properties(host_kernels PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${TFBS_STAND_IN_DIR}")
endif()
