find_package(GTest REQUIRED)

add_executable(kiln_probe probe.cpp)
target_link_libraries(kiln_probe PRIVATE kiln kiln_internal)
add_executable(kiln_chat_probe chat_probe.cpp)
target_link_libraries(kiln_chat_probe PRIVATE kiln kiln_internal)
target_compile_options(kiln_chat_probe PRIVATE -O0)
add_executable(kiln_tokenizer_probe tokenizer_probe.cpp)
target_link_libraries(kiln_tokenizer_probe PRIVATE kiln kiln_internal)
target_compile_options(kiln_tokenizer_probe PRIVATE -O0)

add_library(fake_driver SHARED fake_driver.cpp)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY fake_driver)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER sources EXCLUDE REGEX "/(graph|tuning)_test\\.cpp$")  # These need CUDA's headers.
add_executable(kiln_tests ${sources} float64_outputs.cpp support.cpp fuzz/parsers.cpp)
target_link_libraries(kiln_tests PRIVATE kiln kiln_internal GTest::gmock GTest::gtest_main)
# GoogleTest's templates take far longer to optimise than the tests take to run.
target_compile_options(kiln_tests PRIVATE -O0)
set_source_files_properties(float64_outputs.cpp PROPERTIES COMPILE_OPTIONS -O1)

if(KILN_HAS_CUDA)
  add_library(foreign_kernel SHARED foreign_kernel.cu)
  target_link_libraries(foreign_kernel PRIVATE kiln)
  target_sources(kiln_tests PRIVATE graph_test.cpp tuning_test.cpp)
  target_link_libraries(kiln_tests PRIVATE foreign_kernel kiln_cuda)
  target_compile_definitions(kiln_tests PRIVATE KILN_HAS_CUDNN=$<BOOL:${KILN_HAS_CUDNN}>)
endif()
kiln_unity_build(kiln_tests)

if(KILN_FUZZ)
  add_executable(kiln_fuzz fuzz/fuzzer.cpp fuzz/parsers.cpp)
  target_link_libraries(kiln_fuzz PRIVATE kiln kiln_internal)
  target_link_options(kiln_fuzz PRIVATE -fsanitize=fuzzer)
  kiln_unity_build(kiln_fuzz)
endif()

add_test(NAME kiln_tests COMMAND kiln_tests)
