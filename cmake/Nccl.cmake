# Settles USE_NCCL, and makes the target NCCL. NVIDIA's wheels keep it in a folder beside CUDA's.

if(NOT USE_CUDA)
  choose(USE_NCCL 0 "the build is for the CPU only")
  return()
endif()

file(TO_CMAKE_PATH "$ENV{CMAKE_PREFIX_PATH}" prefixes)
set(roots ${CMAKE_PREFIX_PATH} ${prefixes} ${cuda_roots} ${cuda_root}/../nccl /usr/local /usr)
find_path(nccl_headers nccl.h PATHS ${roots} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
if(nccl_headers)
  find_nvidia_library(nccl nccl 2 ${roots})
endif()
choose_library(USE_NCCL nccl NCCL)
if(USE_NCCL)
  add_library(NCCL INTERFACE IMPORTED)
  target_include_directories(NCCL INTERFACE ${nccl_headers} ${cuda_headers})
  target_link_libraries(NCCL INTERFACE ${nccl} ${cudart} ${CMAKE_DL_LIBS} rt)
endif()
