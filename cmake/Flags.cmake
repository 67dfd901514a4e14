# The build flags. One that is left empty is found out at each configuration.

set(CPU_ONLY "" CACHE STRING "1 to leave out the GPU engines")
set(CUDA_DIR "" CACHE STRING "The CUDA Toolkit to use: the folder that has bin/nvcc")
set(CUDA_ARCH "" CACHE STRING "The GPUs to compile for: auto, all, or a list such as \"8.6 90\"")
set(CUDAHOSTCXX "$ENV{CUDAHOSTCXX}" CACHE STRING "The C++ compiler that nvcc is to use")
set(USE_CUDNN "" CACHE STRING "0 to leave out the cuDNN engine")
set(CUDNN_ROOT "" CACHE STRING "The cuDNN to use: the folder that has include/ and lib/")
set(USE_NCCL "" CACHE STRING "0 to leave out training on several GPUs")
set(USE_MPI "" CACHE STRING "0 to leave out training under mpirun")
set(USE_OPENCV "" CACHE STRING "0 to leave out image files other than JPEG and PNG")
set(USE_LMDB "" CACHE STRING "0 to leave out LMDB databases")
set(USE_LEVELDB "" CACHE STRING "0 to leave out LevelDB databases")
set(USE_HDF5 "" CACHE STRING "0 to leave out HDF5 files")
set(USE_PYTHON "" CACHE STRING "0 to leave out the Python package and Python layers")
set(LAYERS "" CACHE STRING "A folder of layers, and perhaps a caffe.proto, to compile in")
set(PROTOC "" CACHE STRING "The protoc to use, if not the one beside the Protobuf library")
set(SANITIZE "" CACHE STRING "What -fsanitize= gets, such as address,undefined")

# Ends the configuration. Further arguments are more lines of the fix. CMake leaves indented lines
# as they are.
function(stop found needed fix)
  list(JOIN ARGN "\n         " more)
  message(FATAL_ERROR " Found:  ${found}\n Needed: ${needed}\n Fix:    ${fix}\n         ${more}")
endfunction()

# Gives a flag its value for this configuration, and keeps it for the summary and `caffe doctor`.
macro(choose flag value reason)
  set(${flag} "${value}")
  string(SUBSTRING "${flag}             " 0 13 padded)
  string(APPEND summary "\n     ${padded}${value}  (${reason})")
  string(REPLACE " " "," listed "${value}")
  string(STRIP "${build_flags} ${flag}=${listed}" build_flags)
endmacro()

# Settles a USE_ flag. The variable `found` has what was found; `package` is from Packages.cmake.
macro(choose_library flag found package)
  if("${${flag}}" STREQUAL "" AND ${found})
    choose(${flag} 1 "found ${${found}}")
  elseif("${${flag}}" STREQUAL "")
    choose(${flag} 0 "found no ${package}; ${flag}=1 says how to install it")
  elseif(NOT ${flag})
    choose(${flag} 0 "as asked")
  elseif(${found})
    choose(${flag} 1 "as asked; ${${found}}")
  else()
    install_commands(commands ${package})
    stop("no ${package}" "${package}, since ${flag} is on" "set ${flag}=0, or install it:"
         ${commands})
  endif()
endmacro()

# Sets `variable` to the absolute path of the folder that a flag names, as a shell would read it.
function(folder_of variable flag)
  file(TO_CMAKE_PATH "${${flag}}" folder)
  cmake_path(ABSOLUTE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR} NORMALIZE)
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()

function(print_summary)
  message(STATUS "Doppio: ${CMAKE_BUILD_TYPE}, ${CMAKE_CXX_COMPILER_ID} "
                 "${CMAKE_CXX_COMPILER_VERSION}, in ${PROJECT_BINARY_DIR}${summary}")
endfunction()

include(${CMAKE_CURRENT_LIST_DIR}/Packages.cmake)
