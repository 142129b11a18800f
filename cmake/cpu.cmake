file(GLOB cpu_sources CONFIGURE_DEPENDS cpu/*.cc)
target_sources(tf_blocksparse_kernels PRIVATE ${cpu_sources})
