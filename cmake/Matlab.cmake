# Makes the target matcaffe, if Octave is there: the package, in the build folder's matlab/.

find_program(MKOCTFILE mkoctfile)
if(NOT MKOCTFILE OR CMAKE_CROSSCOMPILING)
  add_impossible_target(matcaffe Octave)
  return()
endif()
execute_process(COMMAND ${MKOCTFILE} -p OCTINCLUDEDIR OUTPUT_VARIABLE octave_headers
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
add_library(caffe_mex MODULE EXCLUDE_FROM_ALL matlab/caffe_.cpp)
target_include_directories(caffe_mex SYSTEM PRIVATE ${octave_headers})
target_link_libraries(caffe_mex PRIVATE caffe)
# Octave's `clear all` must not unload libcaffe under its threads.
target_link_options(caffe_mex PRIVATE LINKER:-z,nodelete)
set_target_properties(caffe_mex PROPERTIES PREFIX "" OUTPUT_NAME caffe_ SUFFIX .mex
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/matlab)
add_custom_target(matcaffe COMMAND ${CMAKE_COMMAND} -E copy_directory
                  ${PROJECT_SOURCE_DIR}/matlab/+caffe ${PROJECT_BINARY_DIR}/matlab/+caffe)
add_dependencies(matcaffe caffe_mex modules)
