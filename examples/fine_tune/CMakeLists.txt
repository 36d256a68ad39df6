# A project of its own. It uses an installed kiln, or fetches KILN_GIT_TAG from KILN_GIT_URL.
cmake_minimum_required(VERSION 3.25)
project(fine_tune LANGUAGES CXX)

set(KILN_GIT_TAG origin/main CACHE STRING "The commit of kiln to fetch")
if(KILN_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(kiln GIT_REPOSITORY ${KILN_GIT_URL} GIT_TAG ${KILN_GIT_TAG})
  FetchContent_MakeAvailable(kiln)
else()
  find_package(kiln REQUIRED)
endif()

add_executable(fine_tune main.cpp)
target_link_libraries(fine_tune PRIVATE kiln::kiln)
