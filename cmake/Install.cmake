# What `cmake --install` puts in bin/, lib/, include/, python/, matlab/ and share/. In a wheel the
# prefix is the Python package's own folder.

set(package_place python/caffe)
set(package_to_lib ../../lib)
if(SKBUILD)
  set(package_place .)
  set(package_to_lib lib)
endif()

# Installs a target that finds libcaffe by a relative path, and other libraries where the build did.
# The build folder has the same layout. A path of its own there would be padded with empty entries,
# which the loader takes for the working directory.
function(install_beside target folder to_lib)
  set(search "$ORIGIN/${to_lib}" ${${target}_folders})  # CMake may take CUDA's for a system folder.
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${search}"
                        INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS ${target} RUNTIME DESTINATION bin ARCHIVE DESTINATION lib
          LIBRARY DESTINATION ${folder} ${ARGN})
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
install(FILES ${caffe_proto} DESTINATION include/caffe/proto)
install(FILES cmake/CaffeConfig.cmake DESTINATION lib/cmake/Caffe)
install(FILES cmake/caffe.pc DESTINATION lib/pkgconfig)
install(FILES tools/caffe.bash DESTINATION share/bash-completion/completions RENAME caffe)
install(DIRECTORY models data DESTINATION share/doppio USE_SOURCE_PERMISSIONS FILES_MATCHING
        PATTERN *.prototxt PATTERN *.sh PATTERN *.py PATTERN *_lmdb EXCLUDE)
