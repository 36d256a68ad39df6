# XGrammar, as a static library. Its own CMakeLists.txt would force -Werror and link-time
# optimisation, and build Python's bindings.
kiln_run_toolchain(KILN_XGRAMMAR fetch.py xgrammar)
file(GLOB xgrammar_sources ${KILN_XGRAMMAR}/cpp/*.cc ${KILN_XGRAMMAR}/cpp/converter_ext/*.cc
                           ${KILN_XGRAMMAR}/cpp/support/*.cc)
add_library(kiln_xgrammar STATIC ${xgrammar_sources})
set_target_properties(kiln_xgrammar PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
target_include_directories(kiln_xgrammar SYSTEM PUBLIC ${KILN_XGRAMMAR}/include ${KILN_XGRAMMAR}/3rdparty/dlpack/include
                           PRIVATE ${KILN_XGRAMMAR}/3rdparty/picojson)
# src/infer/grammar.cpp takes its warnings and errors.
target_compile_definitions(kiln_xgrammar PRIVATE XGRAMMAR_LOG_CUSTOMIZE=1 XGRAMMAR_ENABLE_CPPTRACE=0
                                                 XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
# More optimisation, or the sanitizers, would add minutes to a build.
target_compile_options(kiln_xgrammar PRIVATE -w -O1 -g0 -fno-sanitize=all)
