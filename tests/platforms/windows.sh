#!/bin/bash
# windows.sh FOLDER: cross-compiles for Windows in FOLDER. Under Wine it then runs the tests, and
# trains LeNet in a folder whose name no 8-bit code page can hold, with a Ctrl-C on the way.
set -euo pipefail
tests/platforms/windows_libraries.sh "$1/libraries"
top=$PWD
folder=$(realpath "$1")
export WINEPREFIX=$folder/wine WINEPATH=$folder/libraries/bin WINEDEBUG=-all LC_ALL=C.UTF-8
export WINEDLLOVERRIDES=winedbg.exe=d # A crash must end the test, not wait for a debugger.
unset CAFFE_1_0

# Wine's services start once, and away from the tests' pipes, which they would hold open.
mkdir -p "$WINEPREFIX"
wineserver --persistent
trap 'wineserver --kill' EXIT
wine wineboot > "$folder/wine.log" 2>&1

make test BUILD_DIR="$1/build" CPU_ONLY=1 USE_CUDNN=0 USE_MPI=0 USE_PYTHON=0 INSTALL_PACKAGES=0 \
  CMAKE_OPTIONS="--toolchain cmake/mingw-w64.cmake -DWINDOWS_LIBRARIES=$folder/libraries \
  ${CMAKE_OPTIONS:-}"

tools=$folder/build/emulated
rm -rf "$folder/lenet"
mkdir "$folder/lenet"
cd "$folder/lenet"
"$tools/caffe" doctor
name=données-数据
TOOLS=$tools "$top/data/idx.sh" /usr/share/datasets/fashion-mnist $name
sed "s|data/fashion_mnist|$name|" "$top/models/lenet/train_test.prototxt" > $name/train_test.prototxt
sed "s|models/lenet|$name|; s/\(max_iter\|test_interval\): .*/\1: 600/" \
  "$top/models/lenet/solver.prototxt" > $name/solver.prototxt

set -m # Or the shell would have the job ignore SIGINT, which Wine turns into Ctrl-C.
"$tools/caffe" train --solver=$name/solver.prototxt 2> stopped.log &
until grep -qs 'Iteration 0 (' stopped.log; do sleep 0.1 && kill -0 $!; done
kill -INT $!
wait $!
grep 'stopped early' stopped.log
"$tools/caffe" train --solver=$name/solver.prototxt --snapshot="$(echo $name/*.solverstate)" 2> resumed.log
grep 'accuracy = ' resumed.log | tail -n 1 | grep 'accuracy = 0\.[89]'
