# Adds the CUDA back end to the library.

file(GLOB sources CONFIGURE_DEPENDS src/cuda/runtime/*.cpp src/cuda/kernels/*.cu)
list(FILTER sources EXCLUDE REGEX "/(cudnn|cudnn_absent|nccl|nccl_absent)\\.cpp$")
target_sources(kiln PRIVATE ${sources})
target_link_libraries(kiln PRIVATE CUDA::cudart_static CUDA::cublasLt)

# wgmma exists only in sm_90a, whose code runs on no other card. These kernels are built for it
# whatever the other architectures are, and their variants decline on other cards.
file(GLOB sources CONFIGURE_DEPENDS src/cuda/hopper/*.cu src/cuda/hopper/*.cpp)
add_library(kiln_hopper OBJECT ${sources})
set_target_properties(kiln_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(kiln_hopper PRIVATE
                       "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_90a,code=sm_90a>")
target_link_libraries(kiln_hopper PRIVATE kiln_internal kiln_warnings CUDA::toolkit)
kiln_unity_build(kiln_hopper)
target_sources(kiln PRIVATE $<TARGET_OBJECTS:kiln_hopper>)

# Both are compiled when cuDNN is on, so that the stand-in cannot fall behind.
add_library(kiln_cudnn_absent OBJECT src/cuda/runtime/cudnn_absent.cpp)
target_link_libraries(kiln_cudnn_absent PRIVATE kiln_internal kiln_warnings CUDA::toolkit)
if(KILN_HAS_CUDNN)
  target_sources(kiln PRIVATE src/cuda/runtime/cudnn.cpp)
  # It only builds plans. Optimising it would double its compile time for nothing.
  set_source_files_properties(src/cuda/runtime/cudnn.cpp PROPERTIES COMPILE_OPTIONS $<IF:$<BOOL:${KILN_KERNEL_FLAGS}>,-O0,-O1>
                              COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_include_directories(kiln SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_INCLUDE_DIR})
  target_link_libraries(kiln PRIVATE ${CUDNN_LIBRARY} CUDA::nvrtc)
else()
  target_sources(kiln PRIVATE $<TARGET_OBJECTS:kiln_cudnn_absent>)
endif()

# NCCL is opened at run time: by the loader's search, or else where it is now.
if(KILN_HAS_NCCL)
  target_sources(kiln PRIVATE src/cuda/runtime/nccl.cpp)
  target_include_directories(kiln SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_folder)
  set_source_files_properties(src/cuda/runtime/nccl.cpp PROPERTIES
                              COMPILE_DEFINITIONS KILN_NCCL_FOLDER="${nccl_folder}")
else()
  target_sources(kiln PRIVATE src/cuda/runtime/nccl_absent.cpp)
endif()
