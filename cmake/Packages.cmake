# What each package manager calls each library. A dash stands where it has none.

set(managers "sudo apt install" "sudo dnf install" "brew install" "conda install -c conda-forge"
             "vcpkg install")
set(package_pkg-config pkg-config pkgconf-pkg-config pkgconf pkg-config pkgconf)
set(package_Protobuf "libprotobuf-dev protobuf-compiler" "protobuf-devel protobuf-compiler"
                     protobuf libprotobuf protobuf)
set(package_glog libgoogle-glog-dev glog-devel glog glog glog)
set(package_gflags libgflags-dev gflags-devel gflags gflags gflags)
set(package_zlib zlib1g-dev zlib-devel zlib zlib zlib)
set(package_OpenBLAS libopenblas-dev openblas-devel openblas openblas openblas)
set(package_Highway libhwy-dev highway-devel highway libhwy highway)
set(package_libjpeg-turbo libjpeg-dev libjpeg-turbo-devel jpeg-turbo libjpeg-turbo libjpeg-turbo)
set(package_libpng libpng-dev libpng-devel libpng libpng libpng)
set(package_NCCL libnccl-dev libnccl-devel - nccl -)
set(package_OpenMPI "libopenmpi-dev openmpi-bin" openmpi-devel open-mpi openmpi -)
set(package_OpenCV libopencv-imgcodecs-dev opencv-devel opencv libopencv opencv4)
set(package_LMDB liblmdb-dev lmdb-devel lmdb lmdb lmdb)
set(package_LevelDB libleveldb-dev leveldb-devel leveldb leveldb leveldb)
set(package_HDF5 libhdf5-dev hdf5-devel hdf5 hdf5 hdf5)
set(package_GoogleTest "libgtest-dev libgmock-dev" "gtest-devel gmock-devel" googletest
                       "gtest gmock" gtest)
set(package_Python "python3-dev python3-pip" "python3-devel python3-pip" python "python pip" python3)
set(package_Octave octave-dev octave-devel octave octave -)

# Sets `variable` to a list of commands, one for each manager, that install the named packages.
function(install_commands variable)
  set(commands)
  foreach(manager IN LISTS managers)
    list(FIND managers "${manager}" column)
    set(command "${manager}")
    foreach(package ${ARGN})
      list(GET package_${package} ${column} names)
      string(APPEND command " ${names}")
    endforeach()
    list(APPEND commands "${command}")
  endforeach()
  list(FILTER commands EXCLUDE REGEX " -$")
  set(${variable} "${commands}" PARENT_SCOPE)
endfunction()

# Makes a target that only says which package it lacks, and fails.
function(add_impossible_target name package)
  install_commands(commands ${package})
  list(TRANSFORM commands PREPEND "COMMAND;${CMAKE_COMMAND};-E;echo;  ")
  add_custom_target(${name}
    COMMAND ${CMAKE_COMMAND} -E echo "Found no ${package}, which this needs. Install it:"
    ${commands} COMMAND ${CMAKE_COMMAND} -E false VERBATIM)
endfunction()
