// Settings of the calling thread, and the names that Caffe programs expect in namespace caffe.
#pragma once

#include <glog/logging.h>

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <type_traits>
#include <vector>

#include "caffe/config.hpp"
#include "caffe/error.hpp"

namespace doppio {
class Device;
}

namespace caffe {

using std::make_pair;
using std::map;
using std::pair;
using std::set;
using std::shared_ptr;
using std::string;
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

  // "auto", "blas", "cpu", "cuda" or "cudnn". The default is $DOPPIO_ENGINE, else "auto".
  static void set_engine(const string& engine);
  // "fp32", "tf32", "bf16" or "fp16". The default is $DOPPIO_PRECISION, else "auto": fp32 on the
  // CPU and tf32 on a GPU.
  static void set_precision(const string& precision);
  // On a GPU, chooses kernels by shape and not by timing, so that runs repeat bit for bit.
  static void set_deterministic(bool deterministic);
  // For the CPU, in the whole process.
  static void set_threads(int count);

  // Restarts the random numbers of the nets that this thread makes or runs from now on.
  static void set_random_seed(uint64_t seed);

  // "CPU (2 threads), engine cpu, precision fp32". Fails if the settings cannot be met.
  static string Describe();

  // For Doppio's own use: the current GPU's.
  static doppio::Device* device_memory();
};

// Starts glog, with Caffe's form of line, and takes its flags out of the arguments.
void GlobalInit(int* argc, char*** argv);

}  // namespace caffe
