# Builds the CUDA back end, and cuDNN's attention, as modules that the library loads when it needs them.

file(GLOB sources CONFIGURE_DEPENDS src/cuda/runtime/*.cpp src/cuda/runtime/*.cu src/cuda/kernels/*.cu)
list(FILTER sources EXCLUDE REGEX "/(nccl|nccl_absent)\\.cpp$")
kiln_add_module(cuda ${sources})
target_link_libraries(kiln_cuda PRIVATE kiln kiln_internal CUDA::cudart_static CUDA::cublasLt)

# wgmma exists only in sm_90a, whose code runs on no other card. These kernels are built for it
# whatever the other architectures are, and their variants decline on other cards.
file(GLOB sources CONFIGURE_DEPENDS src/cuda/hopper/*.cu src/cuda/hopper/*.cpp)
add_library(kiln_hopper OBJECT ${sources})
set_target_properties(kiln_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(kiln_hopper PRIVATE
                       "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_90a,code=sm_90a>")
target_link_libraries(kiln_hopper PRIVATE kiln_internal kiln_warnings CUDA::toolkit)
kiln_unity_build(kiln_hopper)
target_sources(kiln_cuda PRIVATE $<TARGET_OBJECTS:kiln_hopper>)

# NCCL is opened at run time, so the module is not linked with it, but does search its folder.
if(KILN_HAS_NCCL)
  target_sources(kiln_cuda PRIVATE src/cuda/runtime/nccl.cpp)
  target_include_directories(kiln_cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_folder)
  target_link_directories(kiln_cuda PRIVATE ${nccl_folder})
else()
  target_sources(kiln_cuda PRIVATE src/cuda/runtime/nccl_absent.cpp)
endif()
kiln_unity_build(kiln_cuda)

if(KILN_HAS_CUDNN)
  kiln_add_module(cudnn src/cuda/cudnn/module.cpp)
  # This module only builds plans. Optimising it would double its compile time for nothing.
  target_compile_options(kiln_cudnn PRIVATE $<IF:$<BOOL:${KILN_KERNEL_FLAGS}>,-O0,-O1>)
  target_compile_definitions(kiln_cudnn PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_include_directories(kiln_cudnn SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR} ${KILN_CUDNN_FRONTEND}/include)
  target_link_libraries(kiln_cudnn PRIVATE kiln_cuda kiln kiln_internal ${CUDNN_LIBRARY} CUDA::nvrtc
                                           CUDA::cudart_static)
endif()
