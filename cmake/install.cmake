include(CMakePackageConfigHelpers)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(kiln_cli PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib};$ORIGIN/${bin_to_lib}/kiln-libs")
set_target_properties(kiln ${kiln_modules} PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/kiln-libs")

# The component `runtime` is all that the program needs, and all that a wheel has.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME runtime)
install(TARGETS kiln_cli ${kiln_modules})
install(TARGETS kiln EXPORT kiln LIBRARY NAMELINK_COMPONENT development)

# An installed kiln takes the pinned libraries along, and so does not depend on the user's cache.
foreach(library IN LISTS kiln_pinned_libraries kiln_arrow_libraries)
  file(REAL_PATH ${library} file)
  cmake_path(GET library FILENAME soname)
  install(FILES ${file} DESTINATION ${CMAKE_INSTALL_LIBDIR}/kiln-libs RENAME ${soname})
endforeach()
set(licenses_dir ${CMAKE_INSTALL_DATAROOTDIR}/doc/kiln/licenses)
install(DIRECTORY ${KILN_PINNED}/licenses/ DESTINATION ${licenses_dir})
install(FILES ${KILN_XGRAMMAR}/LICENSE ${KILN_XGRAMMAR}/NOTICE DESTINATION ${licenses_dir}/xgrammar)
# picojson, which XGrammar includes, has its licence only at the top of its header.
install(FILES ${KILN_XGRAMMAR}/3rdparty/picojson/picojson.h DESTINATION ${licenses_dir}/xgrammar)
if(KILN_HAS_ARROW)
  file(GLOB licenses ${KILN_ARROW_FOLDER}/pyarrow-*.dist-info/licenses/*.txt)
  install(FILES ${licenses} DESTINATION ${licenses_dir}/arrow)
endif()

if(KILN_WHEEL)
  # auditwheel adds these libraries themselves. python/kiln/__main__.py points libcurl at the certificates.
  kiln_run_toolchain(wheel_libraries fetch.py wheel-libraries)
  kiln_run_toolchain(wheel_compiler fetch.py wheel-compiler)
  install(DIRECTORY ${wheel_libraries}/licenses/ ${wheel_compiler}/share/licenses/ DESTINATION ${licenses_dir})
  install(FILES ${wheel_libraries}/ssl/cacert.pem DESTINATION ${CMAKE_INSTALL_DATAROOTDIR})
  # The pinned compiler adds its own folder to each library's search path, and CMake leaves it there.
  foreach(module IN LISTS kiln_modules)
    install(CODE "execute_process(COMMAND patchelf --set-rpath [[$ORIGIN:$ORIGIN/kiln-libs]]
                  \"\${CMAKE_INSTALL_PREFIX}/lib/lib${module}.so\" COMMAND_ERROR_IS_FATAL ANY)")
  endforeach()
  return()
endif()

# NVIDIA's libraries and MPI's are often outside the loader's search path.
foreach(module kiln_cuda kiln_cudnn kiln_mpi)
  if(TARGET ${module})
    set_target_properties(${module} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
endforeach()

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME development)
install(FILES ${PROJECT_BINARY_DIR}/train_gpt2cu TYPE BIN)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kiln)
install(DIRECTORY include/kiln TYPE INCLUDE)
# The library is shared and its headers need only the standard library, so users find nothing else.
install(EXPORT kiln NAMESPACE kiln:: FILE kilnConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(kilnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/kilnConfigVersion.cmake DESTINATION ${package_dir})

# The program makes its man page and its completions from its own flags. They get their final names
# only when installed, because CMake would take a dependency on a file named kiln for the library.
function(kiln_install_printed name destination)
  add_custom_command(OUTPUT ${name} DEPENDS kiln_cli COMMAND kiln_cli ${ARGN} > ${name})
  cmake_path(GET destination PARENT_PATH folder)
  cmake_path(GET destination FILENAME installed_name)
  install(FILES ${PROJECT_BINARY_DIR}/${name} DESTINATION ${folder} RENAME ${installed_name})
endfunction()
kiln_install_printed(kiln.1 ${CMAKE_INSTALL_MANDIR}/man1/kiln.1 manpage)
kiln_install_printed(kiln.bash ${CMAKE_INSTALL_DATADIR}/bash-completion/completions/kiln completion bash)
kiln_install_printed(kiln.zsh ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions/_kiln completion zsh)
add_custom_target(kiln_printed ALL DEPENDS kiln.1 kiln.bash kiln.zsh)
install(FILES README.md CHANGELOG.md DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/kiln)
install(DIRECTORY docs examples DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/kiln)

if(PROJECT_IS_TOP_LEVEL)
  include(${CMAKE_CURRENT_LIST_DIR}/package.cmake)
endif()
