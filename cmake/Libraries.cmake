# The system's libraries. `make packages` installs them on Debian and Ubuntu.

# A Python distribution on PATH, with a Protobuf of its own, is used only if CMAKE_PREFIX_PATH says.
set(by_config CONFIG QUIET NO_SYSTEM_ENVIRONMENT_PATH)
set(missing)
set(found_instead)
set(needed)

# Notes a library that is not there, or is older than `least`.
macro(require package found version least)
  if(NOT ${found} OR "${version}" VERSION_LESS "${least}")
    list(APPEND missing ${package})
    list(APPEND needed "${package} ${least}")
    if(${found})
      list(APPEND found_instead "${package} ${version}")
    else()
      list(APPEND found_instead "no ${package}")
    endif()
  endif()
endmacro()

find_package(Threads REQUIRED)
# Since Protobuf 22 only its own CMake files know its many libraries. Debian has none of them.
find_package(Protobuf ${by_config})
if(NOT Protobuf_FOUND)
  find_package(Protobuf QUIET)
endif()
require(Protobuf Protobuf_FOUND "${Protobuf_VERSION}" 3.21)
find_package(gflags ${by_config})
require(gflags gflags_FOUND "${gflags_VERSION}" 2.2)
find_package(glog ${by_config})
require(glog glog_FOUND "${glog_VERSION}" 0.6)
find_package(ZLIB QUIET)
require(zlib ZLIB_FOUND "${ZLIB_VERSION_STRING}" 1.2)
find_package(PkgConfig QUIET)
require(pkg-config PKG_CONFIG_FOUND "${PKG_CONFIG_VERSION_STRING}" 0.29)
pkg_check_modules(OpenBLAS QUIET IMPORTED_TARGET openblas)
require(OpenBLAS OpenBLAS_FOUND "${OpenBLAS_VERSION}" 0.3)
pkg_check_modules(Highway QUIET IMPORTED_TARGET libhwy)
require(Highway Highway_FOUND "${Highway_VERSION}" 1.0.3)
pkg_check_modules(JPEG QUIET IMPORTED_TARGET libjpeg)
require(libjpeg-turbo JPEG_FOUND "${JPEG_VERSION}" 2.1)
pkg_check_modules(PNG QUIET IMPORTED_TARGET libpng)
require(libpng PNG_FOUND "${PNG_VERSION}" 1.6)
if(missing)
  install_commands(commands ${missing})
  list(JOIN found_instead ", " found_instead)
  list(JOIN needed ", " needed)
  stop("${found_instead}" "${needed}, or later"
       "run one of these; with conda, then add its environment to CMAKE_PREFIX_PATH" ${commands})
endif()

# Code from another protoc does not compile. The one beside the library is preferred to PATH's.
get_target_property(protobuf_headers protobuf::libprotobuf INTERFACE_INCLUDE_DIRECTORIES)
list(GET protobuf_headers 0 protobuf_headers)
if(PROTOC)
  set(protoc ${PROTOC})
else()
  find_program(protoc protoc NO_CACHE NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH
               HINTS ${protobuf_headers}/../bin ${protobuf_headers}/../tools/protobuf)
endif()
execute_process(COMMAND ${protoc} --version OUTPUT_VARIABLE protoc_version ERROR_QUIET)
string(REGEX MATCH "[0-9]+(\\.[0-9]+)+" protoc_version "${protoc_version}")
file(STRINGS ${protobuf_headers}/google/protobuf/stubs/common.h number
     REGEX "define GOOGLE_PROTOBUF_VERSION ")
# The library 4.25.3 goes with protoc 25.3, and 3.21.12 with protoc 3.21.12.
string(REGEX MATCH "[0-9]+" number "${number}")
math(EXPR minor "${number} / 1000 % 1000")
math(EXPR patch "${number} % 1000")
if(NOT protoc_version MATCHES "^(3\\.)?${minor}\\.${patch}$")
  set(found "protoc ${protoc_version} at ${protoc}")
  if(NOT protoc_version)
    set(found "no protoc that runs")
  endif()
  install_commands(commands Protobuf)
  stop("${found}" "the protoc of Protobuf ${Protobuf_VERSION}, the library in ${protobuf_headers}"
       "set PROTOC=/path/to/that/protoc, or install the two together:" ${commands})
endif()

# conda's libraries need its own libstdc++, which is newer than that of a system's compiler.
if(EXISTS ${protobuf_headers}/../lib/libstdc++.so)
  link_directories(${protobuf_headers}/../lib)
endif()

# Makes the target `name`, and sets `name`_FOUND to its first library's path if all is there.
function(find_optional name)
  cmake_parse_arguments(arg "" "HEADER" "LIBRARIES;FOLDERS;HINTS" ${ARGN})
  set(places HINTS ${arg_HINTS} PATH_SUFFIXES ${arg_FOLDERS} NO_CACHE)
  find_path(${name}_INCLUDE_DIR ${arg_HEADER} ${places})
  set(libraries)
  foreach(library ${arg_LIBRARIES})
    find_library(${library}_LIBRARY NAMES ${library} ${library}4 ${places})  # vcpkg's OpenCV.
    list(APPEND libraries ${${library}_LIBRARY})
  endforeach()
  if(${name}_INCLUDE_DIR AND NOT libraries MATCHES NOTFOUND)
    add_library(${name} INTERFACE IMPORTED)
    target_include_directories(${name} INTERFACE ${${name}_INCLUDE_DIR})
    target_link_libraries(${name} INTERFACE ${libraries})
    list(GET libraries 0 first)
    set(${name}_FOUND ${first} PARENT_SCOPE)
  endif()
endfunction()

# OpenCV's own CMake files come only with all of OpenCV.
find_optional(OPENCV HEADER opencv2/imgcodecs.hpp FOLDERS opencv5 opencv4
              LIBRARIES opencv_imgcodecs opencv_imgproc opencv_core)
choose_library(USE_OPENCV OPENCV_FOUND OpenCV)
find_optional(VIDEO HEADER opencv2/videoio.hpp FOLDERS opencv5 opencv4
              LIBRARIES opencv_videoio opencv_core)
find_optional(LMDB HEADER lmdb.h LIBRARIES lmdb)
choose_library(USE_LMDB LMDB_FOUND LMDB)
find_optional(LEVELDB HEADER leveldb/db.h LIBRARIES leveldb)
choose_library(USE_LEVELDB LEVELDB_FOUND LevelDB)
if(USE_LEVELDB AND VCPKG_TOOLCHAIN)  # Its LevelDB is static.
  find_package(Snappy CONFIG REQUIRED)
  target_link_libraries(LEVELDB INTERFACE Snappy::snappy)
endif()
find_optional(HDF5 HEADER hdf5.h FOLDERS hdf5/serial LIBRARIES hdf5)
choose_library(USE_HDF5 HDF5_FOUND HDF5)
pkg_check_modules(MPI QUIET IMPORTED_TARGET ompi-c)
choose_library(USE_MPI MPI_VERSION OpenMPI)
