# What becomes of the settings in Makefile.config that this Makefile does not read, as in one of
# Caffe's. IGNORED has a quoted line for each.

why.BLAS := Doppio uses OpenBLAS, and kernels of its own
why.BLAS_INCLUDE := $(why.BLAS)
why.BLAS_LIB := $(why.BLAS)
why.INCLUDE_DIRS := libraries are searched for; CUDNN_ROOT and CMAKE_PREFIX_PATH add places
why.LIBRARY_DIRS := $(why.INCLUDE_DIRS)
why.LIBRARIES := $(why.INCLUDE_DIRS)
why.USE_PKG_CONFIG := $(why.INCLUDE_DIRS)
why.OPENCV_VERSION := the version is found out
why.ANACONDA_HOME := the package is built for the python3 on PATH
why.PYTHON_INCLUDE := $(why.ANACONDA_HOME)
why.PYTHON_LIB := $(why.ANACONDA_HOME)
why.PYTHON_LIBRARIES := $(why.ANACONDA_HOME)
why.WITH_PYTHON_LAYER := Python layers come with USE_PYTHON
why.MATLAB_DIR := make matcaffe builds for Octave; see docs/matlab.md
why.ALLOW_LMDB_NOLOCK := reading a database never locks it
why.TEST_GPUID := the tests use the first GPU of CUDA_VISIBLE_DEVICES
why.Q := VERBOSE=1 shows the commands

IGNORED := $(foreach name,$(sort $(filter-out $(FLAGS) $(SETTINGS),$(IN_CONFIG))),\
  'Makefile.config: $(name) is ignored: $(or $(why.$(name)),there is no such setting)')
