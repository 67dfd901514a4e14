# Drives CMake. Settings come from Makefile.config or the command line: see Makefile.config.example.
#
#   make              the library, the programs in build/tools, and the package in build/python
#   make pycaffe      only the library and that Python package
#   make matcaffe     the package for Octave, in build/matlab
#   make install      copies all that is built to PREFIX
#   make quickstart   also trains LeNet on Fashion-MNIST
#   make test         builds and runs the tests
#   make sanitize     runs them under the address, undefined-behaviour and thread sanitizers
#   make fuzz         feeds the readers mangled files for FUZZ_SECONDS
#   make clean

-include Makefile.config

BUILD_DIR ?= build
JOBS ?= $(shell nproc)
INSTALL_PACKAGES ?= 1
TARGETS ?= programs
PREFIX ?= /usr/local
FUZZ_SECONDS ?= 600

FLAGS := CPU_ONLY CUDA_ARCH USE_CUDNN USE_OPENCV USE_LMDB USE_LEVELDB USE_HDF5 USE_PYTHON SANITIZE
OPTIONS := $(foreach flag,$(FLAGS),"-D$(flag)=$(strip $($(flag)))") $(CMAKE_OPTIONS)

unless_off = $(if $(filter 0 OFF off,$($(1))),,$(2))
PACKAGES := g++ cmake ninja-build pkg-config protobuf-compiler libprotobuf-dev libopenblas-dev \
  libhwy-dev libgoogle-glog-dev libgflags-dev zlib1g-dev libgtest-dev libgmock-dev \
  $(call unless_off,USE_OPENCV,libopencv-imgcodecs-dev) $(call unless_off,USE_LMDB,liblmdb-dev) \
  $(call unless_off,USE_LEVELDB,libleveldb-dev) $(call unless_off,USE_HDF5,libhdf5-dev) \
  $(call unless_off,USE_PYTHON,python3-dev python3-pip)

# Debian 12 has no package of it. If this fails, CMake says what is missing.
GET_NANOBIND = PYTHONPATH="$(BUILD_DIR)/nanobind" python3 -c "import nanobind" 2>/dev/null || \
  { echo "Installing nanobind in $(BUILD_DIR)"; \
    python3 -m pip install --quiet --retries 1 --target "$(BUILD_DIR)/nanobind" "nanobind>=3,<4"; }

.PHONY: all pycaffe matcaffe install packages configure quickstart test runtest sanitize fuzz clean
.NOTPARALLEL:

all: configure
	@cmake --build "$(BUILD_DIR)" --parallel $(JOBS) --target $(TARGETS)

matcaffe: MORE_PACKAGES := octave-dev
pycaffe matcaffe: configure
	@cmake "$(BUILD_DIR)" > /dev/null  # To find what has just been installed.
	@cmake --build "$(BUILD_DIR)" --parallel $(JOBS) --target $@

install: all
	@cmake --install "$(BUILD_DIR)" --prefix "$(PREFIX)"

packages:
	@$(call unless_off,INSTALL_PACKAGES,cmake/install_packages.sh $(PACKAGES) $(MORE_PACKAGES))

# CMake runs again only when the options change.
configure: packages
	@if [ "$$(cat "$(BUILD_DIR)/options" 2>/dev/null)" != '$(OPTIONS)' ]; then \
	  if command -v ninja >/dev/null; then export CMAKE_GENERATOR=Ninja; fi; \
	  $(call unless_off,INSTALL_PACKAGES,$(call unless_off,USE_PYTHON,$(GET_NANOBIND);)) \
	  rm -f "$(BUILD_DIR)/options"; \
	  cmake -S . -B "$(BUILD_DIR)" $(OPTIONS) && echo '$(OPTIONS)' > "$(BUILD_DIR)/options"; \
	fi

quickstart: MORE_PACKAGES := dataset-fashion-mnist
quickstart: all
	@TOOLS="$(BUILD_DIR)/tools" models/lenet/quickstart.sh

test runtest: configure
	@cmake --build "$(BUILD_DIR)" --parallel $(JOBS) --target tests
	@ctest --test-dir "$(BUILD_DIR)" --parallel $(JOBS) --output-on-failure --no-tests=error

sanitize:
	@$(MAKE) test BUILD_DIR="$(BUILD_DIR)/address" CPU_ONLY=1 USE_PYTHON=0 SANITIZE=address,undefined
	@TSAN_OPTIONS="die_after_fork=0 suppressions='$(CURDIR)/tests/thread_sanitizer.supp'" \
	  $(MAKE) test BUILD_DIR="$(BUILD_DIR)/thread" CPU_ONLY=1 USE_PYTHON=0 SANITIZE=thread

fuzz:
	@CC=clang CXX=clang++ $(MAKE) BUILD_DIR="$(BUILD_DIR)/fuzz" CPU_ONLY=1 TARGETS=fuzz_inputs \
	  USE_PYTHON=0 SANITIZE=fuzzer-no-link,address,undefined MORE_PACKAGES="clang libclang-rt-dev"
	@cd "$(BUILD_DIR)/fuzz" && mkdir -p corpus && tests/fuzz_inputs -max_total_time=$(FUZZ_SECONDS) \
	  -max_len=8192 -timeout=20 -close_fd_mask=2 corpus "$(CURDIR)/tests/fuzz/seeds"

# Removes only a folder that CMake made.
clean:
	@if [ -f "$(BUILD_DIR)/CMakeCache.txt" ] && [ ! -f "$(BUILD_DIR)/CMakeLists.txt" ]; then \
	  rm -rf "$(BUILD_DIR)"; \
	fi
