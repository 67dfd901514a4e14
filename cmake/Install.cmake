# What `cmake --install` puts in bin/, lib/, include/, python/ and matlab/. In a wheel the prefix is
# the Python package's own folder.

set(package_place python/caffe)
set(package_to_lib ../../lib)
if(SKBUILD)
  set(package_place .)
  set(package_to_lib lib)
endif()

# Installs a target that finds libcaffe by a relative path.
function(install_beside target folder to_lib)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON
                        INSTALL_RPATH "$ORIGIN/${to_lib};${CMAKE_BUILD_RPATH}")
  install(TARGETS ${target} DESTINATION ${folder} ${ARGN})
endfunction()

foreach(target caffe ${module_targets})
  install_beside(${target} lib .)
endforeach()
foreach(target ${tool_targets})
  install_beside(${target} bin ../lib)
endforeach()
if(USE_PYTHON)
  install_beside(_caffe ${package_place} ${package_to_lib})
  install(DIRECTORY ${package}/ DESTINATION ${package_place} REGEX "\\.so$|__pycache__" EXCLUDE)
endif()
if(SKBUILD)
  return()
endif()
if(TARGET caffe_mex)
  install_beside(caffe_mex matlab ../lib OPTIONAL)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/matlab/+caffe DESTINATION matlab OPTIONAL)
endif()

install(DIRECTORY include/ ${generated}/ DESTINATION include PATTERN *.cc EXCLUDE)
install(FILES proto/caffe.proto DESTINATION include/caffe/proto)
install(FILES cmake/CaffeConfig.cmake DESTINATION lib/cmake/Caffe)
install(FILES cmake/caffe.pc DESTINATION lib/pkgconfig)
