# What `cpack` makes in the build folder: an archive that runs wherever it is unpacked, and where
# there is dpkg a .deb of the same files in /opt/doppio.

find_program(DPKG_SHLIBDEPS dpkg-shlibdeps)
if(WIN32)
  set(CPACK_GENERATOR ZIP)
elseif(DPKG_SHLIBDEPS)
  set(CPACK_GENERATOR TGZ DEB)
else()
  set(CPACK_GENERATOR TGZ)
endif()
set(CPACK_PACKAGE_NAME doppio)
set(CPACK_PACKAGE_VENDOR Doppio)
set(CPACK_PACKAGE_CONTACT Doppio)
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Deep learning framework that runs Caffe's files and programs")
set(CPACK_PACKAGE_DESCRIPTION "The caffe program, its converters, and libcaffe with its interfaces.")
string(TOLOWER doppio-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}
       CPACK_PACKAGE_FILE_NAME)
set(CPACK_STRIP_FILES ON)
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/DebianLayout.cmake)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_CONFLICTS "caffe, caffe-tools-cpu, caffe-tools-cuda")
if(USE_PYTHON)
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "python3-numpy, python3-protobuf, python3-pil")
endif()
include(CPack)
