cmake_minimum_required(VERSION 3.22)
project(Doppio VERSION 1.0.0 LANGUAGES C CXX)

include(cmake/Flags.cmake)
include(cmake/Compiler.cmake)
include(cmake/Cuda.cmake)
include(cmake/Nccl.cmake)
include(cmake/Libraries.cmake)
if(USE_CUDA)
  enable_cuda()
endif()

# Sets `variable` to the files that match, so that a new file needs no edit here.
macro(find_sources variable)
  file(GLOB ${variable} CONFIGURE_DEPENDS ${ARGN})
endmacro()

# libcaffe

set(generated ${PROJECT_BINARY_DIR}/include)
set(DOPPIO_HAS_CUDNN ${USE_CUDNN})
configure_file(cmake/config.hpp.in ${generated}/caffe/config.hpp)
include(cmake/ClassicHeaders.cmake)
include(cmake/layers/Layers.cmake)
cmake_path(GET caffe_proto PARENT_PATH proto_folder)
file(MAKE_DIRECTORY ${generated}/caffe/proto)
set(proto_sources ${generated}/caffe/proto/caffe.pb.cc ${generated}/caffe/proto/caffe.pb.h)
add_custom_command(
  OUTPUT ${proto_sources}
  COMMAND ${protoc} -I${proto_folder}
          --cpp_out=${protoc_cpp_options}${generated}/caffe/proto caffe.proto
  DEPENDS ${caffe_proto} ${protoc})
add_custom_target(generated_proto DEPENDS ${proto_sources})

find_sources(sources src/core/*.cpp src/formats/*.cpp src/data/*.cpp src/ops/*.cpp src/plan/*.cpp
             src/runtime/*.cpp src/layers/*.cpp src/net/*.cpp src/inference/*.cpp
             src/classic/*.cpp src/solver/*.cpp src/engines/*.cpp)
if(WIN32)
  list(FILTER sources EXCLUDE REGEX "_linux\\.cpp$")
else()
  list(FILTER sources EXCLUDE REGEX "_windows\\.cpp$")
endif()
find_sources(kernels src/engines/plain/*.cpp src/engines/cpu/*.cpp src/engines/cpu/*/*.cpp
             src/data/pixels.cpp src/data/stretch.cpp)
if(NOT SANITIZE AND NOT MSVC)
  set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
endif()
if(NOT MSVC)  # A GPU must resize to the same bytes.
  set_property(SOURCE src/data/pixels.cpp APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=off)
endif()

add_library(caffe SHARED ${sources} ${kernels} ${proto_sources})
target_include_directories(caffe PUBLIC include src)
target_include_directories(caffe SYSTEM PUBLIC ${generated})
target_link_libraries(caffe
  PUBLIC protobuf::libprotobuf glog::glog gflags Threads::Threads PkgConfig::OpenBLAS
  PRIVATE PkgConfig::Highway PkgConfig::JPEG PkgConfig::PNG ${CMAKE_DL_LIBS})
add_dependencies(caffe generated_proto)
if(LAYERS)
  target_link_libraries(caffe PRIVATE fork_layers)
endif()
set(module_type MODULE)
if(WIN32)
  target_sources(caffe INTERFACE ${PROJECT_SOURCE_DIR}/cmake/windows.rc)
  target_link_options(caffe PRIVATE $<$<CXX_COMPILER_ID:GNU>:LINKER:--wrap=__emutls_get_address>)
  set(module_type SHARED)  # CMake exports the symbols of no other kind.
endif()
add_custom_target(programs DEPENDS caffe)

foreach(database lmdb leveldb)
  string(TOUPPER ${database} name)
  find_sources(backend src/data/backends/${database}*.cpp)
  if(USE_${name})
    target_sources(caffe PRIVATE ${backend})
    target_link_libraries(caffe PRIVATE ${name})
  endif()
endforeach()

set_source_files_properties(src/data/backends/leveldb_env.cpp PROPERTIES
                            COMPILE_OPTIONS $<IF:$<CXX_COMPILER_ID:MSVC>,/GR-,-fno-rtti>)

# Modules: libcaffe loads each when it is first needed, since their libraries are slow to load.

add_custom_target(modules)
function(add_module name wanted sources)
  if(wanted AND sources)
    add_library(${name} ${module_type} ${sources})
    target_link_libraries(${name} PRIVATE caffe ${ARGN})
    add_dependencies(modules ${name})
    set(module_targets ${module_targets} ${name} PARENT_SCOPE)
  else()
    file(REMOVE ${PROJECT_BINARY_DIR}/lib/lib${name}.so ${PROJECT_BINARY_DIR}/tools/lib${name}.dll)
  endif()
endfunction()

find_sources(opencv_sources src/data/backends/opencv.cpp)
add_module(doppio_opencv ${USE_OPENCV} "${opencv_sources}" OPENCV)
if(VIDEO_FOUND)
  find_sources(video_sources src/data/backends/video.cpp)
endif()
add_module(doppio_video ${USE_OPENCV} "${video_sources}" VIDEO)
find_sources(hdf5_sources src/formats/backends/hdf5.cpp)
add_module(doppio_hdf5 ${USE_HDF5} "${hdf5_sources}" HDF5)

find_sources(gpu_sources src/engines/cuda/*/*.cu src/engines/cuda/*/*.cpp)
if(USE_CUDNN AND gpu_sources)
  find_sources(cudnn_sources src/engines/cudnn/*.cpp)
  list(APPEND gpu_sources ${cudnn_sources})
endif()
add_module(doppio_gpu ${USE_CUDA} "${gpu_sources}" GPU)
add_module(doppio_nccl ${USE_NCCL} src/engines/nccl/group.cpp NCCL)
add_module(doppio_mpi ${USE_MPI} src/solver/backends/mpi.cpp PkgConfig::MPI)

# Programs. In a wheel they are libraries of the same objects, which caffe/_programs.py runs.

find_sources(tools tools/*.cpp)
foreach(source ${tools})
  cmake_path(GET source STEM name)
  string(REGEX REPLACE "^caffe$" caffe_tool target ${name})
  add_library(${name}_objects OBJECT ${source})
  target_link_libraries(${name}_objects PUBLIC caffe gflags ZLIB::ZLIB)
  if(SKBUILD)
    add_library(${target} MODULE)
    set_target_properties(${target} PROPERTIES PREFIX "")
  else()
    add_executable(${target})
  endif()
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY tools)
  target_link_libraries(${target} PRIVATE ${name}_objects)
  add_dependencies(programs ${target})
  list(APPEND tool_targets ${target})
endforeach()
add_dependencies(programs modules)
find_sources(commands tools/commands/*.cpp)
target_sources(caffe_objects PRIVATE ${commands})

add_executable(bench_forward EXCLUDE_FROM_ALL bench/forward.cpp)
target_link_libraries(bench_forward PRIVATE caffe)

include(cmake/Python.cmake)
include(cmake/Matlab.cmake)
include(cmake/Install.cmake)
include(cmake/Package.cmake)
include(cmake/Tests.cmake)
set_property(SOURCE src/inference/doctor.cpp PROPERTY COMPILE_DEFINITIONS
             DOPPIO_COMPILER="$<CONFIG>, $<CXX_COMPILER_ID> $<CXX_COMPILER_VERSION>"
             DOPPIO_FLAGS="${build_flags}" DOPPIO_WHEEL=$<BOOL:${SKBUILD}>)
print_summary()
