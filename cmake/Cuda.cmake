# Settles CPU_ONLY and CUDA_DIR, checks the toolkit, and makes the target GPU of what the engines
# link. CMake's FindCUDAToolkit is not used: it cannot read NVIDIA's pip wheels, nor change its mind.

set(USE_CUDA 0)
if(CPU_ONLY AND USE_CUDNN)
  stop("both CPU_ONLY=${CPU_ONLY} and USE_CUDNN=${USE_CUDNN}" "one of them: cuDNN runs only on a GPU"
       "set USE_CUDNN=0 to build for the CPU, or CPU_ONLY=0 to build for the GPU")
elseif(CPU_ONLY)
  choose(CPU_ONLY 1 "as asked")
  choose(USE_CUDNN 0 "the build is for the CPU only")
  return()
endif()

# nvcc

if(CUDA_DIR STREQUAL /usr/local/cuda AND NOT EXISTS ${CUDA_DIR})  # As Caffe's example had it.
  message(STATUS "CUDA_DIR is ignored: there is no ${CUDA_DIR}")
  set(CUDA_DIR "")
endif()
if(CUDA_DIR)
  folder_of(root CUDA_DIR)
  file(GLOB wheels ${root}/cu[0-9]* ${root}/nvidia/cu[0-9]*)
  find_program(nvcc nvcc PATHS ${root} ${wheels} PATH_SUFFIXES bin NO_DEFAULT_PATH NO_CACHE)
  set(found "no bin/nvcc in CUDA_DIR, ${root}")
else()
  find_program(nvcc NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc NO_CACHE PATH_SUFFIXES bin
               HINTS ${CUDAToolkit_ROOT} PATHS ENV CUDA_PATH ENV CUDA_HOME /usr/local/cuda)
  set(found "no nvcc on PATH or in /usr/local/cuda")
endif()
set(cuda_version 0)
if(nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE text ERROR_QUIET)
  set(found "${nvcc}, which does not run")
  if(text MATCHES "release (([0-9]+)\\.[0-9]+)")
    set(cuda_version ${CMAKE_MATCH_1})
    set(cuda_major ${CMAKE_MATCH_2})
    set(found "CUDA ${cuda_version} at ${nvcc}")
  endif()
endif()
if(cuda_version VERSION_LESS 12)  # The first to compile C++20.
  if(CUDA_DIR OR USE_CUDNN OR NOT CPU_ONLY STREQUAL "")
    stop("${found}" "the CUDA Toolkit, version 12 or 13"
         "set CUDA_DIR to the folder of one, or CPU_ONLY=1 USE_CUDNN=0. To get one, without root:"
         "python3 -m pip install --target build-cuda \"cuda-toolkit[nvcc,cudart,cccl,cublas]==13.0.*\""
         "make CUDA_DIR=build-cuda")
  endif()
  choose(CPU_ONLY 1 "found ${found}; GPUs need CUDA 12 or 13, which CUDA_DIR can name")
  choose(USE_CUDNN 0 "the build is for the CPU only")
  return()
endif()
set(USE_CUDA 1)
choose(CPU_ONLY 0 "found ${found}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${nvcc})

include(${CMAKE_CURRENT_LIST_DIR}/CudaArch.cmake)

# Its host compiler: the one that compiles the rest, which for the system's `c++` is nvcc's default.

set(host "${CUDAHOSTCXX}")
if(NOT host AND NOT CMAKE_CXX_COMPILER MATCHES "/c\\+\\+$")
  set(host ${CMAKE_CXX_COMPILER})
endif()
set(trial ${PROJECT_BINARY_DIR}/CMakeFiles/host_compiler.cu)
file(WRITE ${trial} "")
set(command ${nvcc} -std=c++20 -c ${trial} -o ${trial}.o)
if(host)
  list(APPEND command -ccbin ${host})
endif()
execute_process(COMMAND ${command} -v RESULT_VARIABLE refused OUTPUT_VARIABLE text ERROR_VARIABLE text)
if(refused)
  set(name "the default compiler, ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
  if(host)
    set(name ${host})
  endif()
  string(REGEX REPLACE "#\\$ [^\n]*| The nvcc flag[^\n]*" "" text "${text}")
  string(REGEX MATCH "(unsupported|error|fatal)[^\n]*" reason "${text}")
  string(REGEX REPLACE "^error: #error -- " "" reason "${reason}")
  set(newest 12)  # Every CUDA 12 and 13 takes it.
  if(reason MATCHES "gcc versions later than ([0-9]+)")
    set(newest ${CMAKE_MATCH_1})
  endif()
  stop("CUDA ${cuda_version} refuses ${name}: ${reason}" "a C++20 compiler that ${nvcc} accepts"
       "set CUDA_DIR to a later CUDA, or install such a compiler and name it, as with"
       "sudo apt install g++-${newest} && make CUDAHOSTCXX=g++-${newest}")
endif()

# Its libraries. nvcc tells where it really is, since what PATH has may be a script.

cmake_path(GET nvcc PARENT_PATH cuda_root)
if(text MATCHES "#\\$ _HERE_=([^\r\n]+)")
  file(TO_CMAKE_PATH "${CMAKE_MATCH_1}" cuda_root)
endif()
cmake_path(GET cuda_root PARENT_PATH cuda_root)
set(cuda_roots ${cuda_root} ${cuda_root}/targets/${CMAKE_SYSTEM_PROCESSOR}-linux
               ${cuda_root}/targets/sbsa-linux)
if(cuda_root MATCHES "^/usr/lib/nvidia-cuda-toolkit")  # Debian's has only the compiler there.
  list(APPEND cuda_roots /usr)
endif()

# Sets `variable` to where another of NVIDIA's packages may be. Wheels keep it beside CUDA.
function(places_of variable package)
  file(TO_CMAKE_PATH "$ENV{CMAKE_PREFIX_PATH}" prefixes)
  set(${variable} ${CMAKE_PREFIX_PATH} ${prefixes} ${cuda_roots} ${cuda_root}/../${package} /usr/local
      /usr PARENT_SCOPE)
endfunction()

# Sets `variable` to a library under one of the folders. pip wheels have only its versioned name.
function(find_nvidia_library variable name version)
  unset(library)
  find_library(library NAMES ${name} lib${name}.so.${version} NAMES_PER_DIR PATHS ${ARGN} NO_CACHE
               PATH_SUFFIXES lib lib64 lib/x64 lib/${CMAKE_LIBRARY_ARCHITECTURE} NO_DEFAULT_PATH)
  set(${variable} ${library} PARENT_SCOPE)
endfunction()

find_path(cuda_headers cublasLt.h PATHS ${cuda_roots} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
find_nvidia_library(cudart cudart_static "" ${cuda_roots})
find_nvidia_library(cublas cublasLt ${cuda_major} ${cuda_roots})
find_nvidia_library(classic_cublas cublas ${cuda_major} ${cuda_roots})  # For users' own layers.
if(NOT cuda_headers OR NOT cudart OR NOT cublas)
  string(REPLACE . - dashed ${cuda_version})
  stop("CUDA ${cuda_version} in ${cuda_root}, without cuBLAS or the static runtime"
       "cublasLt.h, and the libraries cublasLt and cudart_static"
       "set CPU_ONLY=1, or add them in the way that CUDA was installed:"
       "sudo apt install libcublas-dev-${dashed} cuda-cudart-dev-${dashed}"
       "sudo dnf install libcublas-devel-${dashed} cuda-cudart-devel-${dashed}"
       "conda install -c conda-forge libcublas-dev cuda-cudart-static cuda-version=${cuda_version}"
       "python3 -m pip install \"cuda-toolkit[cudart,cublas]==${cuda_version}.*\"")
endif()

add_library(GPU INTERFACE IMPORTED)
target_compile_options(GPU INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
target_include_directories(GPU INTERFACE ${cuda_headers})
target_link_libraries(GPU INTERFACE ${cudart} ${cublas} ${CMAKE_DL_LIBS} $<$<PLATFORM_ID:Linux>:rt>)
cmake_path(GET cublas PARENT_PATH doppio_gpu_folders)

include(${CMAKE_CURRENT_LIST_DIR}/Cudnn.cmake)

# CMake keeps the compiler that it first met, unless it is made to forget.
macro(enable_cuda)
  if(NOT "${nvcc} ${cuda_version} ${host}" STREQUAL "${DOPPIO_CUDA_COMPILER}")
    file(REMOVE ${CMAKE_PLATFORM_INFO_DIR}/CMakeCUDACompiler.cmake)
    set(DOPPIO_CUDA_COMPILER "${nvcc} ${cuda_version} ${host}" CACHE INTERNAL "")
  endif()
  set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "" FORCE)
  set(ENV{CUDAHOSTCXX} "${host}")
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # CMake 3.25 refuses names like 90a, so nvcc is told directly.
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  cmake_path(GET cudart PARENT_PATH folder)
  set(ENV{LIBRARY_PATH} "${folder}:$ENV{LIBRARY_PATH}")  # A wheel's nvcc looks in lib64.
  enable_language(CUDA)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)  # Unknown to CMake before 3.25.2.
  set(CMAKE_INCLUDE_SYSTEM_FLAG_CUDA "-isystem ")  # ccache cannot make -isystem=PATH relative.
endmacro()
