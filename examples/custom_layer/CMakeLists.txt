# A project of its own. It uses an installed kiln, or fetches KILN_GIT_TAG from KILN_GIT_URL.
cmake_minimum_required(VERSION 3.25)
project(custom_layer LANGUAGES CXX CUDA)

set(KILN_GIT_TAG origin/main CACHE STRING "The commit of kiln to fetch")
if(KILN_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(kiln GIT_REPOSITORY ${KILN_GIT_URL} GIT_TAG ${KILN_GIT_TAG})
  FetchContent_MakeAvailable(kiln)
else()
  find_package(kiln REQUIRED)
endif()

add_executable(custom_layer main.cpp noise_kernel.cu)
# As a flag, since CMake 3.25.1 does not know that nvcc has C++20.
target_compile_options(custom_layer PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
target_link_libraries(custom_layer PRIVATE kiln::kiln)
