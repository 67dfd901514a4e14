# Each tests/*_test.cpp is a program; the other sources there are a library that all of them link.

find_package(GTest ${by_config})
if(NOT TARGET GTest::gmock_main)
  add_impossible_target(tests GoogleTest)
  return()
endif()
enable_testing()
include(GoogleTest)

find_sources(support tests/*.cpp)
find_sources(tests tests/*_test.cpp)
list(FILTER support EXCLUDE REGEX "_test\\.cpp$")

if(CMAKE_CROSSCOMPILING OR WIN32)
  list(FILTER tests EXCLUDE REGEX "/configure_test\\.cpp$")  # Its mocks are this machine's scripts.
endif()
set(test_folder tests)
if(WIN32)
  set(test_folder tools)  # Where the DLLs are.
endif()

add_library(test_support STATIC ${support})
target_link_libraries(test_support PUBLIC caffe GTest::gmock)
if(CMAKE_CROSSCOMPILING_EMULATOR)
  # The shell of a test finds a script in the place of each program.
  list(JOIN CMAKE_CROSSCOMPILING_EMULATOR "' '" emulator)
  foreach(tool ${tool_targets})
    file(GENERATE OUTPUT emulated/$<TARGET_FILE_BASE_NAME:${tool}>
         CONTENT "#!/bin/sh\nexec '${emulator}' '$<TARGET_FILE:${tool}>' \"$@\"\n"
         FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
  endforeach()
  target_compile_definitions(test_support PUBLIC DOPPIO_EMULATED="${PROJECT_BINARY_DIR}/emulated")
endif()

add_custom_target(tests DEPENDS programs)
foreach(source ${tests})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${test_folder})
  target_link_libraries(${name} PRIVATE test_support caffe GTest::gmock_main PkgConfig::Highway)
  add_dependencies(tests ${name})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()
target_link_libraries(gpu_jpeg_test PRIVATE PkgConfig::JPEG)

# Programs in the manner of old ones, with Boost where it is installed.
function(add_classic_test name source)
  add_executable(${name} tests/classic/${source})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${test_folder} ${ARGN})
  target_link_libraries(${name} PRIVATE caffe)
  add_dependencies(tests ${name})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()
add_classic_test(classic_names names.cpp)
find_path(boost_headers boost/shared_ptr.hpp NO_CACHE)
if(boost_headers AND Protobuf_VERSION VERSION_LESS 3.22 AND glog_VERSION VERSION_LESS 0.7)
  add_classic_test(classic_names_cxx11 names.cpp CXX_STANDARD 11 EXPORT_COMPILE_COMMANDS OFF)
  target_compile_options(classic_names_cxx11 PRIVATE -UCAFFE_LEAN -pedantic-errors -O0)
endif()
if(USE_CUDA)
  add_classic_test(classic_gpu_names gpu_names.cu)
  target_link_libraries(classic_gpu_names PRIVATE GPU ${classic_cublas})
endif()

if(SANITIZE MATCHES fuzzer)
  add_executable(fuzz_inputs tests/fuzz/inputs.cpp)
  set_target_properties(fuzz_inputs PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests)
  target_link_libraries(fuzz_inputs PRIVATE caffe -fsanitize=fuzzer)
  add_dependencies(fuzz_inputs modules)
endif()

# Unoptimised tests compile in half the time, and spend theirs in the library.
if(NOT MSVC)
  set_source_files_properties(${tests} PROPERTIES COMPILE_OPTIONS -O0)
endif()
