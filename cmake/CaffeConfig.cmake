# What find_package(Caffe) reads. It gives the target `caffe`, also named by Caffe_LIBRARIES and Caffe_LIBS.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_package(Protobuf CONFIG QUIET NO_SYSTEM_ENVIRONMENT_PATH)  # As when Doppio was built.
if(NOT Protobuf_FOUND)
  find_dependency(Protobuf)
endif()
find_dependency(gflags)
find_dependency(glog)
find_dependency(PkgConfig)
pkg_check_modules(Caffe_BLAS REQUIRED QUIET IMPORTED_TARGET openblas)

get_filename_component(Caffe_PREFIX ${CMAKE_CURRENT_LIST_DIR}/../../.. ABSOLUTE)
set(Caffe_INCLUDE_DIRS ${Caffe_PREFIX}/include)
set(Caffe_LIBRARIES caffe)
set(Caffe_LIBS caffe)
set(Caffe_DEFINITIONS "")  # caffe/config.hpp has them.
file(STRINGS ${Caffe_INCLUDE_DIRS}/caffe/config.hpp Caffe_CPU_ONLY REGEX "^#define CPU_ONLY")
string(COMPARE NOTEQUAL "${Caffe_CPU_ONLY}" "" Caffe_CPU_ONLY)

if(NOT TARGET caffe)
  add_library(caffe SHARED IMPORTED)
  set_target_properties(caffe PROPERTIES IMPORTED_LOCATION ${Caffe_PREFIX}/lib/libcaffe.so)
  if(WIN32)
    find_library(Caffe_IMPORT_LIBRARY NAMES libcaffe caffe HINTS ${Caffe_PREFIX}/lib REQUIRED)
    set_target_properties(caffe PROPERTIES IMPORTED_LOCATION ${Caffe_PREFIX}/bin/libcaffe.dll
                          IMPORTED_IMPLIB ${Caffe_IMPORT_LIBRARY})
    target_compile_definitions(caffe INTERFACE PROTOBUF_USE_DLLS GLOG_NO_ABBREVIATED_SEVERITIES
                               "CAFFE_PROTO_API=__declspec(dllimport)")
  endif()
  target_include_directories(caffe INTERFACE ${Caffe_INCLUDE_DIRS})
  target_compile_features(caffe INTERFACE cxx_std_11)
  target_link_libraries(caffe INTERFACE protobuf::libprotobuf glog::glog gflags Threads::Threads
                        PkgConfig::Caffe_BLAS)
  if(NOT Caffe_CPU_ONLY)
    find_package(CUDAToolkit QUIET)  # Only programs that call CUDA or caffe_gpu_* need it.
    target_link_libraries(caffe INTERFACE $<TARGET_NAME_IF_EXISTS:CUDA::cudart_static>
                          $<TARGET_NAME_IF_EXISTS:CUDA::cublas>)
  endif()
endif()
