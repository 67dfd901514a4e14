# A project of its own, built against an installed Doppio:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 3.22)
project(Examples CXX)
find_package(Caffe REQUIRED)
if(NOT Caffe_CPU_ONLY)
  set(CMAKE_CUDA_ARCHITECTURES 80 CACHE STRING "With PTX, so also for later GPUs")
  enable_language(CUDA)
endif()

add_executable(classification classification.cpp)
target_link_libraries(classification caffe)

add_executable(train train.cpp)
target_link_libraries(train caffe)

# A layer of one's own: linked into a program, and as a library for `caffe --plugin`.
add_library(softplus_objects OBJECT own_layer/softplus_layer.cpp)
target_link_libraries(softplus_objects PUBLIC caffe)
set_target_properties(softplus_objects PROPERTIES POSITION_INDEPENDENT_CODE ON)
if(NOT Caffe_CPU_ONLY)
  target_sources(softplus_objects PRIVATE own_layer/softplus_layer.cu)
endif()

add_executable(own_layer own_layer/main.cpp)
target_link_libraries(own_layer softplus_objects)

add_library(softplus MODULE)
target_link_libraries(softplus softplus_objects)
