# Settles USE_NCCL, and makes the target NCCL.

if(NOT USE_CUDA)
  choose(USE_NCCL 0 "the build is for the CPU only")
  return()
endif()

places_of(roots nccl)
find_path(nccl_headers nccl.h PATHS ${roots} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
if(nccl_headers)
  find_nvidia_library(nccl nccl 2 ${roots})
endif()
choose_library(USE_NCCL nccl NCCL)
if(USE_NCCL)
  cmake_path(GET nccl PARENT_PATH doppio_nccl_folders)
  add_library(NCCL INTERFACE IMPORTED)
  target_include_directories(NCCL INTERFACE ${nccl_headers} ${cuda_headers})
  target_link_libraries(NCCL INTERFACE ${nccl} ${cudart} ${CMAKE_DL_LIBS} rt)
endif()
