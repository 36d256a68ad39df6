include(CMakePackageConfigHelpers)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(kiln_cli PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
# CUDA's libraries are often outside the loader's search path.
set_target_properties(kiln PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kiln)
install(TARGETS kiln_cli)
install(FILES ${PROJECT_BINARY_DIR}/train_gpt2cu TYPE BIN)
install(TARGETS kiln EXPORT kiln)
if(KILN_HAS_MPI)
  set_target_properties(kiln_mpi PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS kiln_mpi LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
include(${CMAKE_CURRENT_LIST_DIR}/arrow.cmake)
install(DIRECTORY include/kiln TYPE INCLUDE)
# The library is shared and its headers need only the standard library, so users find nothing else.
install(EXPORT kiln NAMESPACE kiln:: FILE kilnConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(kilnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/kilnConfigVersion.cmake DESTINATION ${package_dir})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_STRIP_FILES ON)
  include(CPack)
endif()
