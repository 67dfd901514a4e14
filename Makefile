# Drives CMake. Settings come from Makefile.config or the command line: see Makefile.config.example.
#
#   make              the library, the programs in build/tools, and the package in build/python
#   make pycaffe      only the library and that Python package
#   make matcaffe     the package for Octave, in build/matlab
#   make install      copies all that is built to PREFIX
#   make distribute   the same, to distribute/
#   make quickstart   builds only what it takes to train LeNet on Fashion-MNIST, and does that
#   make test         builds and runs the tests
#   make conformance  compares `caffe` with 440 cases recorded from Caffe 1.0
#   make faults       gives the programs bad input, signals and a full disk
#   make bench        times `caffe` beside PyTorch and others, on the jobs in BENCH
#   make wheel        wheels for pip that need no library of the system, in dist/
#   make package      a .deb and an archive, in build/
#   make test-arm, test-windows, test-debian   the tests under qemu, under Wine, in a fresh Debian
#   make sanitize     the tests under the address, undefined-behaviour and thread sanitizers
#   make fuzz         feeds the readers mangled files for FUZZ_SECONDS
#   make clean

PREDEFINED := PREDEFINED $(subst %,\%,$(.VARIABLES))
-include Makefile.config
IN_CONFIG := $(filter-out $(PREDEFINED),$(.VARIABLES))

FLAGS := CPU_ONLY CUDA_DIR CUDA_ARCH CUDAHOSTCXX USE_CUDNN CUDNN_ROOT USE_OPENCV USE_LMDB \
  USE_LEVELDB USE_HDF5 USE_NCCL USE_MPI USE_PYTHON LAYERS PROTOC SANITIZE
SETTINGS := BUILD_DIR JOBS INSTALL_PACKAGES TARGETS PREFIX FUZZ_SECONDS BENCH CMAKE_OPTIONS \
  CMAKE_PREFIX_PATH DEBUG CUSTOM_CXX VERBOSE DISTRIBUTE_DIR
include cmake/old_config.mk

BUILD_DIR ?= build
override BUILD_DIR := $(strip $(BUILD_DIR))
JOBS ?= $(shell nproc)
INSTALL_PACKAGES ?= 1
TARGETS ?= programs
PREFIX ?= /usr/local
DISTRIBUTE_DIR ?= distribute
FUZZ_SECONDS ?= 600
BENCH ?= all:train all:infer:1 all:infer

ifdef CUSTOM_CXX
  CXX := $(CUSTOM_CXX)
endif
$(foreach name,CXX CMAKE_PREFIX_PATH VERBOSE,\
  $(if $(filter file,$(origin $(name))),$(eval export $(name) := $(strip $($(name))))))
unquoted = $(strip $(subst ',,$(subst ",,$(subst \,,$(1)))))
OPTIONS := $(foreach flag,$(FLAGS),"-D$(flag)=$(call unquoted,$($(flag)))") \
  $(if $(filter 1,$(DEBUG)),$(if $(filter environment,$(origin DEBUG)),,-DCMAKE_BUILD_TYPE=Debug)) \
  $(CMAKE_OPTIONS)

unless_off = $(if $(filter 0 OFF off NO no FALSE false,$($(1))),,$(2))
PACKAGES := g++ cmake ninja-build pkg-config protobuf-compiler libprotobuf-dev libopenblas-dev \
  libhwy-dev libgoogle-glog-dev libgflags-dev zlib1g-dev libjpeg-dev libpng-dev libgtest-dev \
  libgmock-dev $(if $(USE_MPI),$(call unless_off,USE_MPI,libopenmpi-dev openmpi-bin)) \
  $(call unless_off,USE_OPENCV,libopencv-imgcodecs-dev libopencv-videoio-dev) \
  $(call unless_off,USE_LMDB,liblmdb-dev) \
  $(call unless_off,USE_LEVELDB,libleveldb-dev) $(call unless_off,USE_HDF5,libhdf5-dev) \
  $(call unless_off,USE_PYTHON,python3-dev python3-pip)

# Debian 12 has no package of it. If this fails, CMake says what is missing.
GET_NANOBIND = PYTHONPATH="$(BUILD_DIR)/nanobind" python3 -c "import nanobind" 2>/dev/null || \
  { echo "Installing nanobind in $(BUILD_DIR)"; \
    python3 -m pip install --quiet --retries 1 --target "$(BUILD_DIR)/nanobind" "nanobind>=3,<4"; }

.PHONY: all pycaffe matcaffe install wheel package packages configure reconfigure quickstart test \
  distribute runtest conformance faults bench test-arm test-windows test-debian sanitize \
  sanitize-address sanitize-thread fuzz clean
.NOTPARALLEL:

all: configure
	@cmake --build "$(BUILD_DIR)" --parallel $(JOBS) --target $(TARGETS)

# For the goals whose own packages may have been installed since CMake last looked.
reconfigure: configure
	@cmake "$(BUILD_DIR)" > /dev/null

matcaffe: MORE_PACKAGES := octave-dev
pycaffe matcaffe: reconfigure
	@cmake --build "$(BUILD_DIR)" --parallel $(JOBS) --target $@

install: all
	@cmake --install "$(BUILD_DIR)" --prefix "$(PREFIX)"

distribute: all
	@cmake --install "$(BUILD_DIR)" --prefix "$(DISTRIBUTE_DIR)"

# Without a word on CPU_ONLY, a machine with nvcc also builds the wheel for GPUs.
wheel:
	@JOBS=$(JOBS) CUDA_ARCH="$(call unquoted,$(CUDA_ARCH))" \
	  CPU_ONLY=$(or $(strip $(CPU_ONLY)),$(if $(shell command -v nvcc),0,1)) \
	  cmake/wheel/make.sh "$(BUILD_DIR)/wheel"

package: MORE_PACKAGES := dpkg-dev file
package: reconfigure all
	@cd "$(BUILD_DIR)" && cpack

packages:
	@$(call unless_off,INSTALL_PACKAGES,cmake/install_packages.sh $(PACKAGES) $(MORE_PACKAGES))

# CMake starts afresh when a setting changes. What is compiled as before is then kept.
SIGNATURE := $(subst ',,$(OPTIONS) $(CXX) $(CMAKE_PREFIX_PATH) $(IN_CONFIG))
configure: packages
	@if [ "$$(cat "$(BUILD_DIR)/options" 2>/dev/null)" != '$(SIGNATURE)' ]; then \
	  cmake/require_tools.sh || exit; \
	  $(if $(IGNORED),printf '%s\n' $(IGNORED);) \
	  if command -v ninja >/dev/null; then export CMAKE_GENERATOR=Ninja; fi; \
	  $(call unless_off,INSTALL_PACKAGES,$(call unless_off,USE_PYTHON,$(GET_NANOBIND);)) \
	  rm -f "$(BUILD_DIR)/options" "$(BUILD_DIR)/CMakeCache.txt"; \
	  cmake -S . -B "$(BUILD_DIR)" $(OPTIONS) && echo '$(SIGNATURE)' > "$(BUILD_DIR)/options"; \
	fi

quickstart: MORE_PACKAGES := dataset-fashion-mnist
quickstart: configure
	@cmake --build "$(BUILD_DIR)" --parallel $(JOBS) --target caffe_tool convert_mnist_data
	@TOOLS="$(BUILD_DIR)/tools" models/lenet/quickstart.sh
	@echo "Run make to build the rest, such as the converters and the Python package."

test runtest: configure
	@cmake --build "$(BUILD_DIR)" --parallel $(JOBS) --target tests
	@ctest --test-dir "$(BUILD_DIR)" --parallel $(JOBS) --output-on-failure --no-tests=error

conformance faults: MORE_PACKAGES := python3
conformance: all
	@for engine in blas cpu; do \
	  echo "On the $$engine engine:"; \
	  python3 tests/conformance/run.py "$(BUILD_DIR)/tools/caffe" --jobs $(JOBS) \
	    -- --engine=$$engine || exit; \
	done

faults: all
	@python3 tests/faults/run.py "$(BUILD_DIR)/tools"

bench: all
	@python3 bench/compare.py --doppio "$(BUILD_DIR)/tools/caffe" $(BENCH)

# tests/platforms/ has the steps. They are for Debian.
test-arm: MORE_PACKAGES := g++-aarch64-linux-gnu qemu-user
test-windows: MORE_PACKAGES := g++-mingw-w64-x86-64-posix libz-mingw-w64-dev wine wine64 dpkg-dev \
  dataset-fashion-mnist
test-debian: MORE_PACKAGES := debootstrap
test-arm test-windows test-debian: packages
	@JOBS=$(JOBS) tests/platforms/$(@:test-%=%).sh "$(BUILD_DIR)/$(@:test-%=%)"

sanitize: sanitize-address sanitize-thread

sanitize-address:
	@$(MAKE) test BUILD_DIR="$(BUILD_DIR)/address" CPU_ONLY=1 USE_PYTHON=0 SANITIZE=address,undefined

sanitize-thread:
	@TSAN_OPTIONS="die_after_fork=0 suppressions='$(CURDIR)/tests/thread_sanitizer.supp'" \
	  $(MAKE) test BUILD_DIR="$(BUILD_DIR)/thread" CPU_ONLY=1 USE_PYTHON=0 SANITIZE=thread

fuzz:
	@CC=clang CXX=clang++ $(MAKE) BUILD_DIR="$(BUILD_DIR)/fuzz" CPU_ONLY=1 TARGETS=fuzz_inputs \
	  USE_PYTHON=0 SANITIZE=fuzzer-no-link,address,undefined MORE_PACKAGES="clang libclang-rt-dev"
	@cd "$(BUILD_DIR)/fuzz" && mkdir -p corpus && tests/fuzz_inputs -max_total_time=$(FUZZ_SECONDS) \
	  -max_len=8192 -timeout=20 -close_fd_mask=2 corpus "$(CURDIR)/tests/fuzz/seeds"

# Removes only a folder that CMake made.
clean:
	@if [ -d "$(BUILD_DIR)/CMakeFiles" ] && [ ! -f "$(BUILD_DIR)/CMakeLists.txt" ]; then \
	  rm -rf "$(BUILD_DIR)"; \
	fi
