# Each tests/*_test.cpp is a program; the other sources there are a library that all of them link.

find_package(GTest CONFIG QUIET)
if(NOT TARGET GTest::gmock_main)
  choose(tests 0 "GoogleTest was not found; install libgtest-dev and libgmock-dev")
  return()
endif()
enable_testing()
include(GoogleTest)

find_sources(support tests/*.cpp)
find_sources(tests tests/*_test.cpp)
list(FILTER support EXCLUDE REGEX "_test\\.cpp$")

if(support)
  add_library(test_support STATIC ${support})
  target_link_libraries(test_support PUBLIC caffe GTest::gmock)
  set(support test_support)
endif()

add_custom_target(tests DEPENDS programs)
foreach(source ${tests})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests)
  target_link_libraries(${name} PRIVATE ${support} caffe GTest::gmock_main PkgConfig::Highway)
  add_dependencies(tests ${name})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()
if(SANITIZE MATCHES fuzzer)
  add_executable(fuzz_inputs tests/fuzz/inputs.cpp)
  set_target_properties(fuzz_inputs PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests)
  target_link_libraries(fuzz_inputs PRIVATE caffe -fsanitize=fuzzer)
  add_dependencies(fuzz_inputs modules)
endif()

# Unoptimised tests compile in half the time, and spend theirs in the library.
set_source_files_properties(${tests} PROPERTIES COMPILE_OPTIONS -O0)
