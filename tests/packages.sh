#!/bin/bash
# Uses Doppio as it is installed, outside the checkout: tests/packages.sh CHECK...
#   examples     builds examples/ against `cmake --install` of $BUILD_DIR, and runs them
#   packages     trains LeNet from the archive and from the .deb that cpack makes, each unpacked
#   octave       runs matlab_test.m on the same
#   pip=WHAT     has $PYTHON install a wheel or URL in an empty virtual environment, and uses it
#   neighbours=WHEEL   imports it before and after PyTorch, OpenCV, ONNX Runtime and h5py
set -euo pipefail
top=$(realpath "$(dirname "$0")/..")
build=$(realpath "${BUILD_DIR:-$top/build}")
images=/usr/share/datasets/fashion-mnist
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
export GLOG_minloglevel=1 GLOG_log_dir=$work

# Fails, and shows the output, unless the command succeeds and prints a match of the pattern.
expect() {
  "${@:2}" > output 2>&1 && grep -E -m 1 "$1" output || { cat output; echo "wanted $1"; exit 1; }
}

# A short LeNet job, with the converter in the given folder. The first test image is an ankle boot.
prepare_lenet() {
  TOOLS=$1 "$top/data/idx.sh" $images data/fashion_mnist
  cp "$top"/models/lenet/{deploy,train_test}.prototxt .
  sed 's|models/lenet/||; s/max_iter: .*/max_iter: 200/' "$top/models/lenet/solver.prototxt" \
    > solver.prototxt
  zcat $images/t10k-images-idx3-ubyte.gz > pixels
  { echo 'P5 28 28 255'; head -c $((16 + 28 * 28)) pixels | tail -c +17; } > boot.pgm
}

install() {
  cmake --install "$build" --prefix "$PWD/prefix" > /dev/null
  prepare_lenet prefix/bin
}

examples() {
  install
  cmake -S "$top/examples" -B built -DCMAKE_PREFIX_PATH="$PWD/prefix" > /dev/null
  cmake --build built --parallel "${JOBS:-$(nproc)}" > /dev/null
  expect 'iteration 200: accuracy 0\.[7-9]' built/train solver.prototxt lenet.caffemodel
  prefix/bin/compute_image_mean data/fashion_mnist/test_lmdb mean.binaryproto
  printf '%s\n' top trouser pullover dress coat sandal shirt sneaker bag boot > labels.txt
  local files=(deploy.prototxt lenet.caffemodel mean.binaryproto labels.txt boot.pgm)
  expect '^(1\.0000|0\.[5-9]...) - "boot"' built/classification "${files[@]}"
  expect 'agrees' built/own_layer "$top/examples/own_layer/net.prototxt"
  GLOG_minloglevel=0 expect 'own\sbackward' prefix/bin/caffe time --iterations=2 \
    --plugin=built/libsoftplus.so --model="$top/examples/own_layer/net.prototxt"
  # shellcheck disable=SC2046
  c++ -std=c++17 -o by_pkg_config "$top/examples/classification.cpp" \
    $(PKG_CONFIG_PATH=$PWD/prefix/lib/pkgconfig pkg-config --cflags --libs caffe)
  expect '^(1\.0000|0\.[5-9]...) - "boot"' ./by_pkg_config "${files[@]}"
}

packages() {
  cpack --config "$build/CPackConfig.cmake" -B made > /dev/null
  mkdir "an archive"
  tar -xf made/*.tar.gz -C "an archive" --strip-components=1
  dpkg-deb --extract made/*.deb deb
  [ "$(readlink deb/usr/bin/caffe)" = /opt/doppio/bin/caffe ]
  expect 'libprotobuf' dpkg-deb --field made/*.deb Depends
  prepare_lenet "an archive/bin"
  for prefix in "an archive" deb/opt/doppio; do
    expect "^Build .*$prefix/lib/libcaffe.so" "$prefix/bin/caffe" doctor
    rm -f lenet_iter_*
    "$prefix/bin/caffe" train --solver=solver.prototxt
    GLOG_minloglevel=0 expect '\] accuracy = 0\.[7-9]' "$prefix/bin/caffe" test \
      --model=train_test.prototxt --weights=lenet_iter_200.caffemodel
  done
}

octave() {
  install
  expect 'matcaffe passed' octave-cli --norc --path prefix/matlab "$top/tests/matlab_test.m"
}

pip() {
  "${PYTHON:-python3}" -m venv venv
  venv/bin/pip install --quiet "$1"
  prepare_lenet venv/bin
  expect '^class 9$' venv/bin/python "$top/examples/lenet.py" solver.prototxt deploy.prototxt boot.pgm
  grep -E '^accuracy 0\.[7-9]' output
  echo 'input: "x" input_shape { dim: 2 } layer { name: "y" type: "Python" bottom: "x" top: "y"
        python_param { module: "scripts" layer: "Wave" } }' > python.prototxt
  PYTHONPATH=$top/tests/python GLOG_minloglevel=0 expect 'Benchmark ends' \
    venv/bin/caffe time --model=python.prototxt
}

neighbours() {
  "${PYTHON:-python3}" -m venv venv
  venv/bin/pip install --quiet "$1" torch opencv-python-headless onnx onnxruntime h5py
  for other in torch cv2 onnxruntime h5py; do
    for order in {,"global "}{"caffe $other","$other caffe"}; do
      # shellcheck disable=SC2086
      expect 'work together' venv/bin/python "$top/tests/python/neighbours_script.py" $order
    done
  done
}

for check in "$@"; do
  argument=${check#*=}
  [ ! -f "$argument" ] || argument=$(realpath "$argument")
  (cd "$(mktemp -d -p "$work")" && "${check%%=*}" "$argument")
done
