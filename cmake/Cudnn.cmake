# Settles USE_CUDNN and CUDNN_ROOT, checks cuDNN against itself and CUDA, and adds it to GPU.

if(NOT USE_CUDNN AND NOT USE_CUDNN STREQUAL "")
  choose(USE_CUDNN 0 "as asked")
  return()
endif()

function(stop_for_cudnn found needed)
  stop("${found}" "${needed}"
       "set USE_CUDNN=0 (the cuda engine runs every net), or CUDNN_ROOT to such a cuDNN. To get one:"
       "python3 -m pip install --upgrade --no-deps --target build-cudnn \"nvidia-cudnn-cu${cuda_major}==9.*\""
       "make CUDNN_ROOT=build-cudnn"
       "Or: sudo apt install libcudnn9-dev-cuda-${cuda_major}, sudo dnf install libcudnn9-devel-cuda-${cuda_major},"
       "or conda install -c conda-forge cudnn cuda-version=${cuda_major}")
endfunction()

if(CUDNN_ROOT)
  folder_of(root CUDNN_ROOT)
  set(roots ${root} ${root}/cudnn ${root}/nvidia/cudnn)
  set(where "in CUDNN_ROOT, ${root}")
else()
  places_of(roots cudnn)
  set(where "beside CUDA, in CMAKE_PREFIX_PATH, /usr/local or /usr")
endif()
# The header and the library come from the first folder that has a header.
foreach(root ${roots})
  unset(cudnn_headers)
  file(GLOB per_cuda RELATIVE ${root} ${root}/include/${cuda_major}.*)  # NVIDIA's Windows layout.
  find_path(cudnn_headers NAMES cudnn_version.h cudnn.h PATHS ${root} NO_DEFAULT_PATH NO_CACHE
            PATH_SUFFIXES include include/${CMAKE_LIBRARY_ARCHITECTURE} ${per_cuda})
  if(cudnn_headers)
    file(GLOB per_cuda ${root}/lib/${cuda_major}.*/x64)
    find_nvidia_library(cudnn cudnn 9 ${root} ${per_cuda})
    break()
  endif()
endforeach()
if(NOT cudnn_headers AND (USE_CUDNN OR CUDNN_ROOT))
  stop_for_cudnn("no cudnn.h ${where}" "cuDNN 9 for CUDA ${cuda_major}")
elseif(NOT cudnn_headers)
  choose(USE_CUDNN 0 "found no cuDNN; USE_CUDNN=1 says how to install it")
  return()
endif()

# Before version 8 the numbers are in cudnn.h.
find_file(header NAMES cudnn_version.h cudnn.h PATHS ${cudnn_headers} NO_DEFAULT_PATH NO_CACHE)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
file(STRINGS ${header} numbers REGEX "^#define +CUDNN_(MAJOR|MINOR|PATCHLEVEL) +[0-9]")
string(REGEX MATCHALL "[0-9]+" numbers "${numbers}")
list(JOIN numbers . cudnn_version)
if(NOT cudnn_version MATCHES "^9\\.[1-9]")
  stop_for_cudnn("cuDNN ${cudnn_version} in ${cudnn_headers}"
                 "cuDNN 9.1 or a later 9, for CUDA ${cuda_major}")
elseif(NOT cudnn)
  stop_for_cudnn("the header of cuDNN ${cudnn_version} in ${cudnn_headers}, but not its library"
                 "a header and a library of the same cuDNN 9")
endif()
cmake_path(GET cudnn PARENT_PATH folder)
list(PREPEND doppio_gpu_folders ${folder})

if(WIN32)  # It has no run path, so the DLLs go beside the programs.
  file(GLOB dlls ${folder}/../../bin/cudnn*.dll ${folder}/../../../bin/${cuda_major}.*/cudnn*.dll)
  file(COPY ${dlls} DESTINATION ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  install(FILES ${dlls} DESTINATION bin)
  set(ENV{PATH} "${CMAKE_RUNTIME_OUTPUT_DIRECTORY};$ENV{PATH}")
else()  # So that LD_LIBRARY_PATH cannot put another library in its place.
  set(pin LINK_OPTIONS -Wl,--disable-new-dtags,-rpath,${folder})
endif()
if(NOT CMAKE_CROSSCOMPILING)
  try_run(failed compiled ${PROJECT_BINARY_DIR}/CMakeFiles ${CMAKE_CURRENT_LIST_DIR}/cudnn_version.c
          LINK_LIBRARIES ${cudnn} ${pin} COMPILE_OUTPUT_VARIABLE text RUN_OUTPUT_VARIABLE answer)
  if(NOT compiled OR NOT answer MATCHES "^([0-9.]+) for CUDA ([0-9]+)")
    string(REGEX MATCH "[^\n]*(undefined|unresolved|recognized|incompatible)[^\n]*" text "${text}")
    string(STRIP "${text}${answer}" text)
    stop_for_cudnn("${cudnn}, which does not load: ${text}" "a whole cuDNN 9 for CUDA ${cuda_major}")
  elseif(NOT CMAKE_MATCH_1 VERSION_EQUAL cudnn_version)
    stop_for_cudnn("${header} of cuDNN ${cudnn_version}, but ${cudnn} of cuDNN ${CMAKE_MATCH_1}"
                   "a header and a library of the same cuDNN 9")
  elseif(NOT CMAKE_MATCH_2 EQUAL cuda_major)
    stop_for_cudnn("cuDNN ${cudnn_version} for CUDA ${CMAKE_MATCH_2} at ${cudnn}"
                   "cuDNN 9 for CUDA ${cuda_major}, since ${nvcc} is of CUDA ${cuda_version}")
  endif()
endif()

choose(USE_CUDNN 1 "found cuDNN ${cudnn_version} at ${cudnn}")
# Not for nvcc, so that builds with and without cuDNN can share their kernels.
target_compile_definitions(GPU INTERFACE $<$<COMPILE_LANGUAGE:CXX>:DOPPIO_CUDNN>)
target_include_directories(GPU BEFORE INTERFACE ${cudnn_headers})  # CUDA's may have another.
target_link_libraries(GPU INTERFACE ${cudnn})
