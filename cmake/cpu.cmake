file(GLOB cpu_sources CONFIGURE_DEPENDS
     "${CMAKE_CURRENT_LIST_DIR}/../cpu/*.cc" "${CMAKE_CURRENT_LIST_DIR}/../cpu/launch/*.cc")
target_sources(tf_blocksparse_kernels PRIVATE ${cpu_sources})

file(GLOB cpu_kernel_sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/../cpu/kernels/*.cc")

# Compiles `sources` into namespace `isa`, on cpu/simd/<layer>.h, with the remaining flags.
function(add_cpu_objects sources isa layer lanes)
  add_library(cpu_${isa} OBJECT ${sources})
  target_compile_definitions(cpu_${isa} PRIVATE
                             TFBS_ISA=${isa} TFBS_LANES=${lanes}
                             TFBS_SIMD_HEADER="cpu/simd/${layer}.h")
  # Only an explicit Fma is fused, so that an expression rounds alike wherever it is inlined.
  target_compile_options(cpu_${isa} PRIVATE
                         -O2 -ffp-contract=off -fno-math-errno -fno-strict-aliasing
                         -fvisibility=hidden ${ARGN})
  # One file a build, because parsing the intrinsics takes longer than compiling most kernels.
  set_target_properties(cpu_${isa} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_sources(tf_blocksparse_kernels PRIVATE $<TARGET_OBJECTS:cpu_${isa}>)
endfunction()

function(add_cpu_build)
  add_cpu_objects("${cpu_kernel_sources}" ${ARGV})
endfunction()

function(add_int8_build)
  add_cpu_objects("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../cpu/kernels/panel_int8.cc" ${ARGV})
endfunction()

function(add_amx_build)
  add_cpu_objects("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../cpu/kernels/amx/panel_amx.cc" ${ARGV})
endfunction()

add_cpu_build(generic generic 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_flags -mavx2 -mfma -mf16c -mprfchw)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_cpu_build(avx2 avx2 8 ${avx2_flags})
  add_cpu_build(avx512 avx512 16 ${avx512_flags})
  add_cpu_build(avx512_bf16 avx512 16 ${avx512_flags} -mavx512bf16 -mavx512vnni)
  add_int8_build(avx2_vnni avx2 8 ${avx2_flags} -mavxvnni)
  add_int8_build(avx512_vnni avx512 16 ${avx512_flags} -mavx512vnni)
  add_amx_build(amx avx512 16 ${avx512_flags} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_cpu_build(neon neon 4)
  add_int8_build(neon_dot neon 4 -march=armv8.2-a+dotprod)
endif()

if(TFBS_PLAIN_BUILDS AND avx2_flags)
  # The int8 and AMX kernels of other processors with plain code for their intrinsics, so that tests run them.
  set(plain -DTFBS_PLAIN_DOT -O1 -Wno-psabi)
  add_int8_build(plain_avx2_vnni generic 8 ${plain} -DTFBS_PLAIN_VNNI)
  add_int8_build(plain_avx512_vnni generic 16 ${plain} -DTFBS_PLAIN_VNNI)
  add_int8_build(plain_avx512 generic 16 ${plain} -mavx2)
  add_amx_build(plain_amx generic 16 ${plain} -DTFBS_PLAIN_VNNI)
  set_source_files_properties(cpu/builds.cc PROPERTIES COMPILE_DEFINITIONS TFBS_PLAIN_BUILDS)
endif()
