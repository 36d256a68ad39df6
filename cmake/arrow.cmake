# Builds and installs the module that reads Parquet and Arrow files. The library loads it from its own
# folder when it meets such a file.
if(NOT KILN_HAS_ARROW)
  file(REMOVE ${PROJECT_BINARY_DIR}/libkiln_arrow.so)  # An earlier build may have left one.
  return()
endif()

add_library(kiln_arrow MODULE src/data/arrow/module.cpp)
target_include_directories(kiln_arrow PRIVATE src)
target_include_directories(kiln_arrow SYSTEM PRIVATE ${ARROW_INCLUDE_DIR})
target_link_libraries(kiln_arrow PRIVATE kiln_warnings nlohmann_json::nlohmann_json ${PARQUET_LIBRARY}
                                         ${ARROW_LIBRARY})
add_dependencies(kiln kiln_arrow)
install(TARGETS kiln_arrow LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})

if(ARROW_LIBRARY MATCHES "/pyarrow/")
  # The wheel's libraries need nothing else, so an installed kiln takes them along and does not
  # depend on the user's cache.
  get_filename_component(wheel ${ARROW_LIBRARY} DIRECTORY)
  file(GLOB licenses ${wheel}-*.dist-info/licenses/*.txt)
  install(FILES ${ARROW_LIBRARY} ${PARQUET_LIBRARY} ${licenses} DESTINATION ${CMAKE_INSTALL_LIBDIR}/kiln-arrow)
  set_target_properties(kiln_arrow PROPERTIES INSTALL_RPATH "$ORIGIN/kiln-arrow")
else()
  set_target_properties(kiln_arrow PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
