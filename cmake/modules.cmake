# A module is a shared library that kiln loads from its own folder at first use: see
# src/system/module.h. It is named libkiln_NAME.so.
function(kiln_add_module name)
  add_library(kiln_${name} SHARED ${ARGN})
  target_include_directories(kiln_${name} PRIVATE src)
  target_link_libraries(kiln_${name} PRIVATE kiln_warnings)
  set_property(GLOBAL APPEND PROPERTY KILN_MODULES kiln_${name})
endfunction()

if(KILN_HAS_CUDA)
  include(${CMAKE_CURRENT_LIST_DIR}/cuda.cmake)
endif()

if(KILN_HAS_MPI)
  kiln_add_module(mpi src/distributed/mpi/module.cpp)
  target_link_libraries(kiln_mpi PRIVATE MPI::MPI_CXX)
endif()

# Arrow's C++ libraries come out of the pyarrow wheel, where they have only their versioned names.
if(KILN_HAS_ARROW)
  set(kiln_arrow_libraries libparquet.so.2700 libarrow.so.2700)
  list(TRANSFORM kiln_arrow_libraries PREPEND ${KILN_ARROW_FOLDER}/pyarrow/)
  kiln_add_module(arrow src/data/arrow/module.cpp)
  target_include_directories(kiln_arrow SYSTEM PRIVATE ${KILN_ARROW_FOLDER}/pyarrow/include
                                                       ${KILN_PINNED}/include)
  target_link_libraries(kiln_arrow PRIVATE ${kiln_arrow_libraries})
endif()

# kiln would load a module that an earlier build has left, and that is now turned off.
get_property(kiln_modules GLOBAL PROPERTY KILN_MODULES)
foreach(module kiln_arrow kiln_cuda kiln_cudnn kiln_mpi)
  if(NOT module IN_LIST kiln_modules)
    file(REMOVE ${PROJECT_BINARY_DIR}/lib${module}.so)
  endif()
endforeach()
