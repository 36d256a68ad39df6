# Compiles a target's files in groups, if KILN_UNITY is on. With CXX, CUDA's files stay apart, so
# that many cores can share them. Most of a file's compile time goes into
# the libraries' headers and templates, which a group handles once. The groups depend on the names
# and the headers in each file, so configure again after an edit. Otherwise the files share a
# precompiled header.
function(kiln_unity_build target)
  if(NOT KILN_UNITY)
    target_precompile_headers(${target} PRIVATE
                              $<$<COMPILE_LANGUAGE:CXX>:${PROJECT_SOURCE_DIR}/src/precompiled.h>)
    # For a file with options of its own, the compiler reads the header as text, which is no fault.
    set_target_properties(${target} PROPERTIES PCH_WARN_INVALID OFF)
    return()
  endif()
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.(cpp|cu)$")
  if(KILN_UNITY STREQUAL "CXX")
    list(FILTER sources EXCLUDE REGEX "\\.cu$")
  endif()
  # Only files of one language and with the same options can be joined.
  set(kinds "")
  foreach(source IN LISTS sources)
    get_source_file_property(definitions ${source} COMPILE_DEFINITIONS)
    get_source_file_property(options ${source} COMPILE_OPTIONS)
    cmake_path(GET source EXTENSION suffix)
    if(NOT definitions)
      string(REPLACE NOTFOUND "" options "${options}")
      string(MAKE_C_IDENTIFIER "${target}${suffix}${options}" kind)
      list(APPEND kinds ${kind})
      list(APPEND files_of_${kind} ${source})
      set(options_of_${kind} "${options}")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES kinds)
  foreach(kind IN LISTS kinds)
    execute_process(COMMAND ${Python3_EXECUTABLE} -B ${PROJECT_SOURCE_DIR}/scripts/unity_groups.py
                            ${CMAKE_CURRENT_BINARY_DIR}/${kind}_ ${files_of_${kind}}
                    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
                    OUTPUT_VARIABLE groups COMMAND_ERROR_IS_FATAL ANY)
    set_source_files_properties(${files_of_${kind}} PROPERTIES HEADER_FILE_ONLY ON)
    set_source_files_properties(${groups} PROPERTIES COMPILE_OPTIONS "${options_of_${kind}}")
    target_sources(${target} PRIVATE ${groups})
  endforeach()
  # GCC takes each included file for a header, where anonymous namespaces are suspect.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>
                         $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wno-subobject-linkage>)
endfunction()
