# Settles CPU_ONLY, CUDA_ARCH and USE_CUDNN, and makes the target GPU of what the engines link.

set(USE_CUDA 0)
if(CPU_ONLY)
  choose(CPU_ONLY 1 "as asked")
else()
  find_package(CUDAToolkit 12 QUIET)  # The first to compile C++20.
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    set(USE_CUDA 1)
    choose(CPU_ONLY 0 "found CUDA ${CUDAToolkit_VERSION} at ${CUDAToolkit_NVCC_EXECUTABLE}")
  elseif(CPU_ONLY STREQUAL "")
    choose(CPU_ONLY 1 "found no CUDA Toolkit 12 or later; put its nvcc on PATH")
  else()
    message(FATAL_ERROR "CPU_ONLY is off, but no CUDA Toolkit 12 or later was found. "
                        "Put its nvcc on PATH, or set CPU_ONLY=1.")
  endif()
endif()
if(NOT USE_CUDA)
  choose(USE_CUDNN 0 "the build is for the CPU only")
  return()
endif()

if(CUDA_ARCH)
  choose(CUDA_ARCH "${CUDA_ARCH}" "as asked")
else()
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE present RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" present "${present}")
  if(present AND NOT failed)
    list(REMOVE_DUPLICATES present)
    list(TRANSFORM present REPLACE "^9\\.0$" 90a)
    list(TRANSFORM present REPLACE "\\." "")
    list(JOIN present " " present)
    choose(CUDA_ARCH "${present}" "the GPUs of this machine")
  else()
    choose(CUDA_ARCH "80-virtual 90a" "found no GPU; this runs on Ampere and later")
  endif()
endif()

# CMake 3.25 refuses names like 90a, so nvcc is told directly.
set(nvcc_flags --extended-lambda --expt-relaxed-constexpr -Xcompiler=-Wall)
string(REGEX MATCHALL "[^ ,;]+" architectures "${CUDA_ARCH}")
foreach(arch ${architectures})
  if(arch MATCHES "^([0-9]+)-virtual$")
    list(APPEND nvcc_flags -gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1})
  elseif(arch MATCHES "^(code=sm_)?([0-9]+[af]?)$")
    list(APPEND nvcc_flags -gencode=arch=compute_${CMAKE_MATCH_2},code=sm_${CMAKE_MATCH_2})
  elseif(arch MATCHES "^code=compute_([0-9]+)$")
    list(APPEND nvcc_flags -gencode=arch=compute_${CMAKE_MATCH_1},${arch})
  elseif(NOT arch MATCHES "^(-gencode|(-gencode=)?arch=compute_.*)$")  # Caffe's spelling.
    message(FATAL_ERROR "CUDA_ARCH has \"${arch}\"; write names such as 86, 90a or 80-virtual.")
  endif()
endforeach()

set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "")
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)  # Unknown to CMake before 3.25.2.

list(APPEND CMAKE_BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})  # CMake takes it for a system folder.
add_library(GPU INTERFACE IMPORTED)
target_compile_options(GPU INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
target_link_libraries(GPU INTERFACE CUDA::cudart_static CUDA::cublas CUDA::cublasLt)

find_optional(CUDNN HEADER cudnn_graph.h LIBRARIES cudnn  # That header is new in version 9.
              HINTS ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_LIBRARY_DIR})
choose_library(USE_CUDNN CUDNN_FOUND "cuDNN 9 was not found; add its folder to CMAKE_PREFIX_PATH")
if(USE_CUDNN)
  target_compile_definitions(GPU INTERFACE DOPPIO_CUDNN)
  target_link_libraries(GPU INTERFACE CUDNN)
endif()
