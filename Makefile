# Drives CMake. Settings come from Makefile.config or the command line: see Makefile.config.example.
#
#   make              the library and the programs, in build/tools
#   make quickstart   also trains LeNet on Fashion-MNIST
#   make test         builds and runs the tests
#   make clean

-include Makefile.config

BUILD_DIR ?= build
JOBS ?= $(shell nproc)
INSTALL_PACKAGES ?= 1
TARGETS ?= programs

FLAGS := CPU_ONLY CUDA_ARCH USE_CUDNN USE_OPENCV USE_LMDB USE_LEVELDB USE_HDF5 SANITIZE
OPTIONS := $(foreach flag,$(FLAGS),"-D$(flag)=$(strip $($(flag)))") $(CMAKE_OPTIONS)

unless_off = $(if $(filter 0 OFF off,$($(1))),,$(2))
PACKAGES := g++ cmake ninja-build pkg-config protobuf-compiler libprotobuf-dev libopenblas-dev \
  libhwy-dev libgoogle-glog-dev libgflags-dev zlib1g-dev libgtest-dev libgmock-dev \
  $(call unless_off,USE_OPENCV,libopencv-imgcodecs-dev) $(call unless_off,USE_LMDB,liblmdb-dev) \
  $(call unless_off,USE_LEVELDB,libleveldb-dev) $(call unless_off,USE_HDF5,libhdf5-dev)

.PHONY: all packages configure quickstart test runtest clean
.NOTPARALLEL:

all: configure
	@cmake --build "$(BUILD_DIR)" --parallel $(JOBS) --target $(TARGETS)

packages:
	@$(call unless_off,INSTALL_PACKAGES,cmake/install_packages.sh $(PACKAGES) $(MORE_PACKAGES))

# CMake runs again only when the options change.
configure: packages
	@if [ "$$(cat "$(BUILD_DIR)/options" 2>/dev/null)" != '$(OPTIONS)' ]; then \
	  if command -v ninja >/dev/null; then export CMAKE_GENERATOR=Ninja; fi; \
	  rm -f "$(BUILD_DIR)/options"; \
	  cmake -S . -B "$(BUILD_DIR)" $(OPTIONS) && echo '$(OPTIONS)' > "$(BUILD_DIR)/options"; \
	fi

quickstart: MORE_PACKAGES := dataset-fashion-mnist
quickstart: all
	@TOOLS="$(BUILD_DIR)/tools" models/lenet/quickstart.sh

test runtest: configure
	@cmake --build "$(BUILD_DIR)" --parallel $(JOBS) --target tests
	@ctest --test-dir "$(BUILD_DIR)" --parallel $(JOBS) --output-on-failure --no-tests=error

# Removes only a folder that CMake made.
clean:
	@if [ -f "$(BUILD_DIR)/CMakeCache.txt" ] && [ ! -f "$(BUILD_DIR)/CMakeLists.txt" ]; then \
	  rm -rf "$(BUILD_DIR)"; \
	fi
