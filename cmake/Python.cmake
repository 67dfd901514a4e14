# Settles USE_PYTHON, and makes the target pycaffe: the package, in the build folder's python/.

set(Python_FIND_UNVERSIONED_NAMES FIRST)  # The python3 that the user would get.
find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.Embed ${SKBUILD_SABI_COMPONENT})
set(python_with_nanobind)
if(Python_FOUND)
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E env "PYTHONPATH=$ENV{PYTHONPATH}:${PROJECT_BINARY_DIR}/nanobind"
            ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind 3 CONFIG QUIET)
  if(nanobind_FOUND)
    set(python_with_nanobind ${Python_EXECUTABLE})
  endif()
endif()
if(USE_PYTHON AND Python_FOUND AND NOT nanobind_FOUND)
  stop("${Python_EXECUTABLE}, without nanobind 3" "nanobind 3, since USE_PYTHON is on"
       "set USE_PYTHON=0, or: ${Python_EXECUTABLE} -m pip install \"nanobind>=3,<4\"")
elseif(USE_PYTHON STREQUAL "" AND Python_FOUND AND NOT nanobind_FOUND)
  choose(USE_PYTHON 0 "found no nanobind 3; USE_PYTHON=1 says how to install it")
else()
  choose_library(USE_PYTHON python_with_nanobind Python)
endif()

# For Python layers in the programs.
set(embeds 0)
if(USE_PYTHON AND TARGET Python::Python AND NOT WIN32 AND NOT SKBUILD)
  set(embeds 1)
  set_source_files_properties(python/embed.cpp PROPERTIES
                              COMPILE_DEFINITIONS DOPPIO_PYTHON="${Python_EXECUTABLE}")
endif()
add_module(doppio_python ${embeds} python/embed.cpp Python::Python)
if(NOT USE_PYTHON)
  add_custom_target(pycaffe COMMAND echo "USE_PYTHON is 0: build with USE_PYTHON=1 to see why" COMMAND false)
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/python/caffe)
# The domain keeps its types and exceptions apart from those of other packages that use nanobind.
nanobind_add_module(_caffe NB_SUPPRESS_WARNINGS STABLE_ABI NB_DOMAIN doppio
                    python/assemble.cpp python/blob.cpp python/gil.cpp python/module.cpp
                    python/net.cpp python/predictor.cpp python/python_layer.cpp python/solver.cpp)
target_link_libraries(_caffe PRIVATE caffe)
set_target_properties(_caffe PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
if(NOT SKBUILD)
  set_target_properties(nanobind-static PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()

find_sources(package_sources python/caffe/*.py python/caffe/*.pyi python/caffe/py.typed
             python/caffe/*/*.py)
add_custom_command(
  OUTPUT ${package}/proto/caffe_pb2.py
  COMMAND ${CMAKE_COMMAND} -E copy_directory ${PROJECT_SOURCE_DIR}/python/caffe ${package}
  COMMAND ${protoc} -I${proto_folder} --python_out=${package}/proto
          $<$<VERSION_GREATER_EQUAL:${Protobuf_VERSION},3.20>:--pyi_out=${package}/proto> caffe.proto
  DEPENDS ${caffe_proto} ${package_sources}
  COMMAND_EXPAND_LISTS)
add_custom_target(pycaffe ALL DEPENDS ${package}/proto/caffe_pb2.py)
add_dependencies(pycaffe _caffe modules generated_proto)
add_dependencies(programs pycaffe)

if(NOT SKBUILD)
  add_library(oracle MODULE tests/python/oracle.cpp)
  target_link_libraries(oracle PRIVATE caffe)
  add_dependencies(pycaffe oracle)
endif()
