# The stand-in libcuda.so.1, with its PTX interpreter. None of it ships.
set(stand_in_dir "${PROJECT_SOURCE_DIR}/build/stand_in")

file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/ptx/*.cc emulator/driver/*.cc)
add_library(stand_in SHARED ${emulator_sources})
target_compile_definitions(stand_in PRIVATE TFBS_IMAGE_DIR="${image_dir}")
# The interpreter is plain C++, whose loops over the lanes of a warp the compiler vectorises.
target_compile_options(stand_in PRIVATE -fno-math-errno -fno-trapping-math ${avx2_flags})
target_link_libraries(stand_in PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(stand_in PRIVATE -Wl,--no-undefined)
set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 CXX_VISIBILITY_PRESET hidden
                      UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                      LIBRARY_OUTPUT_DIRECTORY "${stand_in_dir}")

if(TFBS_TENSORFLOW)
  # TensorFlow lists no GPU unless all of these open.
  foreach(library cudart.so.12 nvidia-ml.so.1 cublas.so.12 cublasLt.so.12 cufft.so.11
                  cusolver.so.11 cusparse.so.12 cudnn.so.9)
    file(MAKE_DIRECTORY "${stand_in_dir}")
    file(CREATE_LINK libcuda.so.1 "${stand_in_dir}/lib${library}" SYMBOLIC)
  endforeach()
  add_library(host_kernels MODULE emulator/host_kernels.cc)
  target_compile_options(host_kernels PRIVATE -O0)
  target_link_libraries(host_kernels PRIVATE tfbs_tensorflow)
  set_target_properties(host_kernels PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${stand_in_dir}")
endif()
