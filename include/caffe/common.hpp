// Settings of the calling thread, and the names that Caffe programs expect in namespace caffe.
#pragma once

#include <gflags/gflags.h>
#include <glog/logging.h>

#include <cfloat>
#include <climits>
#include <cmath>
#include <fstream>
#include <iostream>
#include <map>
#include <set>
#include <sstream>

#include "caffe/config.hpp"
#include "caffe/error.hpp"
#include "caffe/util/device_alternate.hpp"
#include "caffe/util/shared.hpp"

#define STRINGIFY(text) #text
#define AS_STRING(macro) STRINGIFY(macro)
#define NOT_IMPLEMENTED throw ::caffe::Error(std::string(__func__) + " is not implemented")
#define INSTANTIATE_CLASS(name) template class name<float>
#define DISABLE_COPY_AND_ASSIGN(name) \
 private:                             \
  name(const name&) = delete;         \
  name& operator=(const name&) = delete

struct cublasContext;

namespace cv {
class Mat;
}

namespace doppio {
class Device;
}

namespace caffe {

using std::fstream;
using std::ios;
using std::isinf;
using std::isnan;
using std::make_pair;
using std::map;
using std::ostringstream;
using std::pair;
using std::set;
using std::shared_ptr;
using std::string;
using std::stringstream;
using std::vector;

// A net takes these settings each time it runs.
class Caffe {
 public:
  enum Brew : uint8_t { CPU, GPU };

  static Brew mode();
  static void set_mode(Brew mode);

  // These three fail, with the cause, if there is no GPU to use.
  static int DeviceCount();
  static void SetDevice(int device_id);
  static void DeviceQuery();  // Logs the current GPU's properties.
  static bool CheckDevice(int device_id);
  static int FindDevice(int first_id = 0);  // -1 if there is none from that one on.
  static int current_device();
  static cublasContext* cublas_handle();  // In util/math_functions.hpp, for nvcc.

  // "auto", "blas", "cpu", "cuda" or "cudnn". The default is $DOPPIO_ENGINE, else "auto".
  static void set_engine(const string& engine);
  // "fp32", "tf32", "bf16", "fp16" or "int8". The default is $DOPPIO_PRECISION, else "auto": fp32
  // on the CPU and tf32 on a GPU.
  static void set_precision(const string& precision);
  // On a GPU, chooses kernels by shape and not by timing, so that runs repeat bit for bit.
  static void set_deterministic(bool deterministic);
  // For the CPU, in the whole process.
  static void set_threads(int count);

  // Restarts the random numbers of the nets that this thread makes or runs from now on.
  static void set_random_seed(uint64_t seed);
  class RNG;  // In util/rng.hpp.

  // The data layers of the nets that this thread makes from now on read only that rank's share.
  static void set_solver_count(int count);
  static void set_solver_rank(int rank);
  static int solver_count();
  static int solver_rank();
  static bool root_solver() { return solver_rank() == 0; }

  // "CPU (2 threads), engine cpu, precision fp32". Fails if the settings cannot be met.
  static string Describe();

  // For Doppio's own use: the current GPU's.
  static doppio::Device* device_memory();
};

// Starts glog, with Caffe's form of line, and takes its flags out of the arguments.
void GlobalInit(int* argc, char*** argv);

}  // namespace caffe
