#!/bin/bash
# windows_libraries.sh FOLDER: builds Doppio's libraries for Windows into FOLDER, from Debian's
# source packages. They are for the tests: as few as will do, and quick to compile, not to run.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
source "$here/apt.sh"
mkdir -p "$1"/{src,bin,lib,include}
prefix=$(realpath "$1")
jobs=${JOBS:-$(nproc)}
host=x86_64-w64-mingw32
lean="-DWIN32_LEAN_AND_MEAN -w"  # <windows.h> is most of the time that these take to compile.

configure() {
  cmake -S . -B out -G Ninja --toolchain "$here/../../cmake/mingw-w64.cmake" \
    -DCMAKE_INSTALL_PREFIX="$prefix" -DWINDOWS_LIBRARIES="$prefix" -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS="-DNDEBUG $lean" -DBUILD_TESTING=0 "$@"
}
build() {
  configure "$@"
  cmake --build out --parallel "$jobs" --target install
}

# These three keep state that a program shares with libcaffe, so they are DLLs.
gflags() { build -DBUILD_SHARED_LIBS=1 -DBUILD_gflags_nothreads_LIB=0 -DREGISTER_INSTALL_PREFIX=0; }
google-glog() { build -DBUILD_SHARED_LIBS=1 -DWITH_{GTEST,UNWIND,SYMBOLIZE}=0; }
protobuf() {
  configure -DBUILD_SHARED_LIBS=1 -Dprotobuf_{BUILD_TESTS,BUILD_PROTOC_BINARIES,WITH_ZLIB}=0
  cmake --build out --parallel "$jobs" --target libprotobuf
  cp out/libprotobuf.dll "$prefix/bin"
  cp out/libprotobuf.dll.a "$prefix/lib"
  (cd src && find google \( -name '*.h' -o -name '*.inc' \) -exec cp --parents -t "$prefix/include" {} +)
}
highway() { build -DHWY_ENABLE_{CONTRIB,EXAMPLES,TESTS}=0; }
googletest() { build; }
libjpeg-turbo() { build -DENABLE_SHARED=0 -DWITH_{SIMD,TURBOJPEG}=0 -DCMAKE_C_FLAGS="$lean"; }
libpng1.6() { build -DPNG_{STATIC,TESTS,EXECUTABLES}=0 -DCMAKE_C_FLAGS="$lean"; }
lmdb() {
  make -C libraries/liblmdb CC=$host-gcc-posix AR=$host-ar W=-w liblmdb.a
  cp libraries/liblmdb/liblmdb.a "$prefix/lib"
  cp libraries/liblmdb/lmdb.h "$prefix/include"
}
openblas() {
  local options=(HOSTCC=gcc "CC=$host-gcc-posix" CROSS=1 BINARY=64 TARGET=NEHALEM ONLY_CBLAS=1
    BUILD_SINGLE=1 NO_SHARED=1 USE_THREAD=0 USE_LOCKING=1 "COMMON_OPT=-O1 $lean" "MAKE_NB_JOBS=$jobs")
  make "${options[@]}" libs
  make "${options[@]}" PREFIX="$prefix" install
}

cd "$prefix/src"
for package in gflags google-glog highway libjpeg-turbo libpng1.6 lmdb googletest protobuf openblas; do
  [ ! -e $package.done ] || continue
  echo "Building $package for Windows; the log is $PWD/$package.log"
  [ -d "$prefix/apt" ] || private_apt "$prefix/apt" deb-src amd64 update
  (
    private_apt "$prefix/apt" deb-src amd64 source $package
    cd $package-*/
    $package
  ) > $package.log 2>&1
  touch $package.done
done
# GCC 12.2's std::filesystem::path takes char for Latin-1 (its bug 95048). This copy takes UTF-8.
header=$($host-g++-posix -print-file-name=include/c++/bits/fs_path.h)
[ -e "$prefix/include/bits/fs_path.h" ] || sed \
  's/struct _UCvt : std::codecvt<wchar_t, char, std::mbstate_t>/struct _UCvt : std::codecvt_utf8_utf16<wchar_t>/' \
  "$header" | install -D -m 644 /dev/stdin "$prefix/include/bits/fs_path.h"
cp -u /usr/$host/lib/{zlib1,libwinpthread-1}.dll "$prefix/bin"
for name in libstdc++-6 libgcc_s_seh-1; do
  cp -u "$($host-g++-posix -print-file-name=$name.dll)" "$prefix/bin"
done
