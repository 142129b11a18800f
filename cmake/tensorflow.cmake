# The op library. Its name holds the TensorFlow version, which the package checks before loading it.
execute_process(
  COMMAND "${CMAKE_COMMAND}" -E env TF_CPP_MIN_LOG_LEVEL=3 "${Python_EXECUTABLE}" -c [[
import tensorflow as tf
defines = [flag for flag in tf.sysconfig.get_compile_flags() if flag.startswith("-D")]
print(".".join(tf.__version__.split(".")[:2]), tf.sysconfig.get_lib(), *defines, sep=";")
]]
  OUTPUT_VARIABLE tf_defines OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT tf_defines tf_version tf_root)
message(STATUS "Building against TensorFlow ${tf_version} in ${tf_root}")

# What any C++ that includes TensorFlow's headers needs.
add_library(tfbs_tensorflow INTERFACE)
target_include_directories(tfbs_tensorflow SYSTEM INTERFACE "${tf_root}/include"
                           "${tf_root}/include/external/highwayhash"
                           "${tf_root}/include/external/farmhash_archive/src")
target_compile_options(tfbs_tensorflow INTERFACE ${tf_defines} -DNDEBUG -fvisibility=hidden)
target_link_libraries(tfbs_tensorflow INTERFACE "${tf_root}/libtensorflow_framework.so.2"
                      "${tf_root}/libtensorflow_cc.so.2")
# The default linker takes eight times as long over TensorFlow's symbols.
include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=gold TFBS_HAS_GOLD)
if(TFBS_HAS_GOLD)
  target_link_options(tfbs_tensorflow INTERFACE -fuse-ld=gold)
endif()

file(GLOB tf_sources CONFIGURE_DEPENDS tf_ops/*.cc)
add_library(tf_blocksparse_ops MODULE ${tf_sources})
target_compile_options(tf_blocksparse_ops PRIVATE -O1)
target_link_libraries(tf_blocksparse_ops PRIVATE tf_blocksparse_kernels tfbs_tensorflow)
set_target_properties(tf_blocksparse_ops PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                      OUTPUT_NAME "tf_blocksparse_ops-tf${tf_version}"
                      LIBRARY_OUTPUT_DIRECTORY "${TFBS_OUTPUT_DIR}")
