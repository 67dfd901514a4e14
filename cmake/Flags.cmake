# The build flags. One that is left empty is found out at each configuration.

set(CPU_ONLY "" CACHE STRING "1 to leave out the GPU engines")
set(CUDA_ARCH "" CACHE STRING "The GPUs to compile for, such as \"80 90a\"")
set(USE_CUDNN "" CACHE STRING "0 to leave out the cuDNN engine")
set(USE_OPENCV "" CACHE STRING "0 to leave out image files")
set(USE_LMDB "" CACHE STRING "0 to leave out LMDB databases")
set(USE_LEVELDB "" CACHE STRING "0 to leave out LevelDB databases")
set(USE_HDF5 "" CACHE STRING "0 to leave out HDF5 files")
set(USE_PYTHON "" CACHE STRING "0 to leave out the Python package and Python layers")
set(SANITIZE "" CACHE STRING "What -fsanitize= gets, such as address,undefined")

# Gives a flag its value for this configuration, and keeps the reason for the summary.
macro(choose flag value reason)
  set(${flag} "${value}")
  string(SUBSTRING "${flag}             " 0 13 padded)
  string(APPEND summary "\n     ${padded}${value}  (${reason})")
endmacro()

# Settles a USE_ flag. `found` is what was found, or false; `missing` says what to do then.
macro(choose_library flag found missing)
  if("${${flag}}" STREQUAL "" AND ${found})
    choose(${flag} 1 "found ${${found}}")
  elseif("${${flag}}" STREQUAL "")
    choose(${flag} 0 "${missing}")
  elseif(NOT ${flag})
    choose(${flag} 0 "as asked")
  elseif(${found})
    choose(${flag} 1 "as asked")
  else()
    message(FATAL_ERROR "${flag} is on, but: ${missing}. Or set ${flag}=0.")
  endif()
endmacro()

function(print_summary)
  message(STATUS "Doppio: ${CMAKE_BUILD_TYPE}, ${CMAKE_CXX_COMPILER_ID} "
                 "${CMAKE_CXX_COMPILER_VERSION}, in ${PROJECT_BINARY_DIR}${summary}")
endfunction()
