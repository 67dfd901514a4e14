# What the wheels are built with, all from conda-forge.
channels: [conda-forge, nodefaults]
dependencies:
  - sysroot_linux-64=2.28  # The oldest glibc that they run on.
  - gxx_linux-64=12
  - cmake
  - ninja
  - pkg-config
  - patchelf>=0.18
  - python=3.12
  - pip
  - libprotobuf=3.21  # A later protoc writes Python that only a Protobuf as late can import.
  - glog
  - gflags
  - libhwy
  - openblas=*=*pthreads*
  - zlib
  - libjpeg-turbo
  - libpng
  - lmdb
  - leveldb
  - hdf5=1.14=nompi*  # Later ones link Amazon's SDK,
  - libcurl<8.19  # and later ones of this link ICU.
