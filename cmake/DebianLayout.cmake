# cpack reads this twice for the .deb: to choose the prefix, and when the files are in place, to put
# the programs on PATH, their completion where Bash looks, and the Python package on Python's path.

if(NOT CPACK_GENERATOR STREQUAL DEB)
  return()
elseif(NOT CPACK_PRE_BUILD_SCRIPTS)
  set(CPACK_PACKAGING_INSTALL_PREFIX /opt/doppio)
  set(CPACK_PRE_BUILD_SCRIPTS ${CMAKE_CURRENT_LIST_FILE})
  return()
endif()

set(root ${CPACK_TEMPORARY_DIRECTORY})
set(prefix ${CPACK_PACKAGING_INSTALL_PREFIX})
file(GLOB programs RELATIVE ${root}${prefix} ${root}${prefix}/bin/*)
file(MAKE_DIRECTORY ${root}/usr/bin ${root}/usr/share/bash-completion/completions)
foreach(file ${programs} share/bash-completion/completions/caffe)
  file(CREATE_LINK ${prefix}/${file} ${root}/usr/${file} SYMBOLIC)
endforeach()
if(EXISTS ${root}${prefix}/python)
  file(WRITE ${root}/usr/lib/python3/dist-packages/doppio.pth "${prefix}/python\n")
endif()
