cmake_minimum_required(VERSION 3.25)
project(kiln VERSION 0.3.0 DESCRIPTION "Trains, fine-tunes and runs language models" LANGUAGES CXX)

set(KILN_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO for a machine with a card")
set(KILN_CUDNN AUTO CACHE STRING "Use cuDNN's attention: ON, OFF or AUTO")
set(KILN_NCCL AUTO CACHE STRING "Train on several GPUs: ON, OFF or AUTO")
set(KILN_MPI AUTO CACHE STRING "Start under mpirun: ON, OFF or AUTO")
option(KILN_ARROW "Read Parquet and Arrow files" ON)
option(KILN_PYTHON "Build the Python module" OFF)
option(KILN_TESTS "Build the tests" OFF)
option(KILN_FUZZ "Build the fuzzer too, which needs Clang" OFF)
option(KILN_WERROR "Treat warnings in kiln's source as errors" OFF)
option(KILN_ALL_CARDS "Build for all supported cards, and not only for this machine's" OFF)
option(KILN_WHEEL "Install for a wheel; toolchain/build_backend.py sets the rest" OFF)
set(KILN_UNITY OFF CACHE STRING "Compile files in groups, which is quicker from scratch: ON, OFF or CXX")
set(KILN_KERNEL_FLAGS "" CACHE STRING "Further compiler flags for the CPU's kernels")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
include(GNUInstallDirs)
include(cmake/dependencies.cmake)
include(cmake/unity.cmake)
include(cmake/xgrammar.cmake)

# What all of kiln's own code is compiled with.
add_library(kiln_internal INTERFACE)
target_include_directories(kiln_internal INTERFACE src include)
target_link_libraries(kiln_internal INTERFACE kiln_pinned OpenMP::OpenMP_CXX)
add_library(kiln_warnings INTERFACE)
# GCC 12's -Wrestrict reports std::string's own operator+, wherever that happens to be inlined.
target_compile_options(kiln_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic;-Wshadow;$<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>;$<$<BOOL:${KILN_WERROR}>:-Werror>>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra;$<$<BOOL:${KILN_WERROR}>:-Werror=all-warnings>>")

set(folders api core cpu cuda data distributed formats formats/gguf infer lab lab/cases lab/float64 llmc model
            model/families model/layers ops optim report serve settings system tokenizer
            tokenizer/jinja train/loop train/plan train/task)
list(TRANSFORM folders REPLACE ".+" "src/\\0/*.cpp")
file(GLOB sources CONFIGURE_DEPENDS ${folders})
add_library(kiln SHARED ${sources})
add_library(kiln::kiln ALIAS kiln)
set_target_properties(kiln PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR})
target_compile_features(kiln PUBLIC cxx_std_20)
target_include_directories(kiln PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(kiln PRIVATE kiln_internal kiln_warnings kiln_xgrammar ${kiln_libraries})
# Without errno and traps to preserve, loops with sqrt and comparisons vectorise. No value changes.
target_compile_options(kiln PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno;-fno-trapping-math;-ffp-contract=fast>")
# The library's messages name the CUDA that its module needs.
set(cuda_major $<IF:$<BOOL:${KILN_HAS_CUDA}>,${CUDAToolkit_VERSION_MAJOR},0>)
set_source_files_properties(src/cuda/loader.cpp PROPERTIES COMPILE_DEFINITIONS KILN_CUDA_MAJOR=${cuda_major})
# CI optimises little, to build quickly, except where the tests spend their time.
if(KILN_KERNEL_FLAGS)
  file(GLOB kernels src/core/*.cpp src/cpu/*.cpp src/lab/float64/*.cpp src/lab/compare.cpp)
  set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "${KILN_KERNEL_FLAGS}")
endif()
# GCC reports a branch of toml++'s formatter that it has inlined, and that is never taken.
set_source_files_properties(src/settings/config_file.cpp PROPERTIES COMPILE_OPTIONS -Wno-array-bounds)
kiln_unity_build(kiln)

include(cmake/modules.cmake)

file(GLOB sources CONFIGURE_DEPENDS src/cli/*.cpp)
add_executable(kiln_cli ${sources})
set_target_properties(kiln_cli PROPERTIES OUTPUT_NAME kiln)
kiln_describe_build(built_with)
target_compile_definitions(kiln_cli PRIVATE KILN_VERSION="${PROJECT_VERSION}" KILN_BUILT_WITH="${built_with}")
target_link_libraries(kiln_cli PRIVATE kiln kiln_internal kiln_warnings ${EDITLINE_LIBRARY})
target_include_directories(kiln_cli SYSTEM PRIVATE ${EDITLINE_INCLUDE_DIR})
kiln_unity_build(kiln_cli)

# Under llm.c's name, the program takes llm.c's flags.
file(CREATE_LINK kiln ${PROJECT_BINARY_DIR}/train_gpt2cu SYMBOLIC)

if(KILN_PYTHON)
  include(cmake/python.cmake)
endif()
include(cmake/install.cmake)
if(KILN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
