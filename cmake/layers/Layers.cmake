# The layers in the folder LAYERS: makes the target fork_layers of their sources, and sets
# caffe_proto to our file with the additions of every caffe.proto there.

set(caffe_proto ${PROJECT_SOURCE_DIR}/proto/caffe.proto)
set(work ${PROJECT_BINARY_DIR}/layers)
file(REMOVE_RECURSE ${work}/include)
if(NOT LAYERS)
  return()
endif()

folder_of(root LAYERS)
file(GLOB_RECURSE files CONFIGURE_DEPENDS ${root}/*.cpp ${root}/*.cu ${root}/*.h ${root}/*.hpp
     ${root}/*.cuh ${root}/caffe.proto)
function(files_matching variable pattern)
  list(FILTER files INCLUDE REGEX "${pattern}")
  set(${variable} ${files} PARENT_SCOPE)
endfunction()
files_matching(sources "\\.cpp$")
files_matching(kernels "\\.cu$")
files_matching(headers "\\.(h|hpp|cuh)$")
files_matching(protos "\\.proto$")
files_matching(framework "/(blob|net|solver|layer_factory)\\.[ch]pp$")
if(NOT sources)
  stop("no .cpp file in LAYERS, ${root}" "the sources of layers" "name their folder")
elseif(framework)
  list(GET framework 0 first)
  stop("${first}, so LAYERS is a whole Caffe" "only the layers that the fork added or changed"
       "copy their .hpp, .cpp and .cu files, and the fork's caffe.proto, to a folder of their own")
endif()
if(USE_CUDA)
  foreach(source ${sources})  # These helpers are templates of kernels, so they need nvcc.
    file(STRINGS ${source} calls REGEX "caffe_gpu_|_gpu_(gemm|bias)|(2col|2im)(_nd)?_gpu|cublas")
    if(calls)
      set_source_files_properties(${source} PROPERTIES LANGUAGE CUDA)
    endif()
  endforeach()
  list(APPEND sources ${kernels})
endif()
list(LENGTH sources count)
choose(LAYERS ${root} "${count} source files")

# Wherever a header is, the sources name it as if it were in Caffe's tree.
foreach(place . caffe caffe/layers caffe/util)
  file(MAKE_DIRECTORY ${work}/include/${place})
  foreach(header ${headers})
    cmake_path(GET header FILENAME name)
    file(CREATE_LINK ${header} ${work}/include/${place}/${name} SYMBOLIC COPY_ON_ERROR)
  endforeach()
endforeach()

if(protos)
  add_executable(merge_proto ${CMAKE_CURRENT_LIST_DIR}/merge_proto.cpp)
  target_link_libraries(merge_proto PRIVATE protobuf::libprotobuf)
  set(descriptors)
  foreach(proto ${caffe_proto} ${protos})
    cmake_path(GET proto PARENT_PATH folder)
    string(MD5 name ${proto})
    add_custom_command(OUTPUT ${work}/${name}.pb DEPENDS ${proto} VERBATIM
                       COMMAND ${protoc} -I${folder} -o${work}/${name}.pb ${proto})
    list(APPEND descriptors ${work}/${name}.pb)
  endforeach()
  set(caffe_proto ${work}/caffe.proto)
  add_custom_command(OUTPUT ${caffe_proto} DEPENDS merge_proto ${descriptors} VERBATIM
                     COMMAND merge_proto ${caffe_proto} ${descriptors})
endif()

# Forks were written for C++98 or 11, with Boost at hand, and their warnings are not ours to mend.
add_library(fork_layers OBJECT ${sources})
set_target_properties(fork_layers PROPERTIES CXX_STANDARD 17 CUDA_STANDARD 17
                      EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(fork_layers PRIVATE -w -UCAFFE_LEAN)
files_matching(preludes "/prelude\\.hpp$")
foreach(prelude ${preludes})
  target_compile_options(fork_layers PRIVATE "SHELL:-include \"${prelude}\"")
endforeach()
foreach(flag CPU_ONLY USE_OPENCV USE_LMDB USE_LEVELDB USE_HDF5)  # Tested before any #include.
  target_compile_definitions(fork_layers PRIVATE $<$<BOOL:${${flag}}>:${flag}>)
endforeach()
target_include_directories(fork_layers PRIVATE ${work}/include include ${generated})
target_link_libraries(fork_layers PRIVATE protobuf::libprotobuf glog::glog gflags PkgConfig::OpenBLAS
                      $<$<BOOL:${USE_OPENCV}>:OPENCV>)
add_dependencies(fork_layers generated_proto)
if(USE_CUDA)
  target_link_libraries(fork_layers PRIVATE GPU ${classic_cublas})
  set(caffe_folders ${doppio_gpu_folders})
endif()
