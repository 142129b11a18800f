# Compiles each file of cuda/kernels for each target with NVRTC, and embeds the results.
set(TFBS_CUDA_ARCHS "sm_75;sm_80;sm_90;sm_100;sm_120;compute_80"
    CACHE STRING "sm_XX for a cubin, compute_XX for PTX, or none")
set(TFBS_CUDA_IMAGES "" CACHE PATH "Embed the images in this folder, and compile none")

file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cc cuda/driver/*.cc cuda/launch/*.cc)
file(GLOB cuda_modules CONFIGURE_DEPENDS cuda/kernels/*.cu)
string(REGEX MATCHALL "[^;, ]+" cuda_targets "${TFBS_CUDA_ARCHS}")
list(REMOVE_ITEM cuda_targets none)
set(image_dir "${PROJECT_BINARY_DIR}/cuda")
if(TFBS_CUDA_IMAGES)
  set(image_dir "${TFBS_CUDA_IMAGES}")
endif()

set(images "")
set(EMBEDDED "")
set(LISTED "")
foreach(target IN LISTS cuda_targets)
  if(NOT target MATCHES "^(sm|compute)_(75|[89][0-9]|1[0-9][0-9])$")
    message(FATAL_ERROR "A CUDA target must be like sm_90 or compute_90, from 75 up; got '${target}'")
  endif()
  foreach(source IN LISTS cuda_modules)
    get_filename_component(module "${source}" NAME_WE)
    set(image "${image_dir}/${module}.${target}")
    # A cubin is assembled from PTX, so one run gives both. Hopper's has instructions of its own.
    string(REPLACE "compute_" "sm_" cubin "${target}")
    string(REPLACE "sm_" "compute_" ptx "${target}")
    set(outputs "${image}")
    if(cubin IN_LIST cuda_targets AND ptx IN_LIST cuda_targets AND NOT cubin STREQUAL "sm_90")
      set(outputs "")
      if(target STREQUAL cubin)
        set(outputs "${image}" "${image_dir}/${module}.${ptx}")
      endif()
    endif()
    if(outputs AND NOT TFBS_CUDA_IMAGES)
      add_custom_command(
        OUTPUT ${outputs}
        COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cmake/nvrtc.py"
                "${PROJECT_SOURCE_DIR}" "${source}" "${target}" ${outputs}
        DEPENDS "${source}" "${PROJECT_SOURCE_DIR}/cmake/nvrtc.py"
        DEPFILE "${image}.d"
        COMMENT "Compiling ${module}.cu for ${target}")
    endif()
    list(APPEND images "${image}")
    string(APPEND EMBEDDED "TFBS_EMBED(${module}, ${target}, \"${image}\")\n")
    string(APPEND LISTED "TFBS_LIST(${module}, ${target}),\n")
  endforeach()
endforeach()

# A target of their own lets the images compile beside everything else.
add_custom_target(cuda_images DEPENDS ${images})
add_dependencies(tf_blocksparse_kernels cuda_images)
configure_file(cmake/embedded_images.cc.in embedded_images.cc @ONLY)
set_source_files_properties("${PROJECT_BINARY_DIR}/embedded_images.cc" PROPERTIES
                            SKIP_UNITY_BUILD_INCLUSION ON OBJECT_DEPENDS "${images}")
target_sources(tf_blocksparse_kernels PRIVATE ${cuda_sources}
               "${PROJECT_BINARY_DIR}/embedded_images.cc")
target_link_libraries(tf_blocksparse_kernels PRIVATE ${CMAKE_DL_LIBS})
