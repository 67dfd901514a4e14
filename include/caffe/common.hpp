// Settings of the calling thread, and the names that Caffe programs expect in namespace caffe.
#pragma once

#include <glog/logging.h>

#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "caffe/config.hpp"
#include "caffe/error.hpp"

namespace caffe {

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

  // "auto", "blas", "cpu", "cuda" or "cudnn". The default is $DOPPIO_ENGINE, else "auto".
  static void set_engine(const string& engine);
  // "fp32", "tf32", "bf16" or "fp16". The default is $DOPPIO_PRECISION, else "auto": fp32 on the
  // CPU and tf32 on a GPU.
  static void set_precision(const string& precision);
  // For the CPU, in the whole process.
  static void set_threads(int count);

  // Nets that are made from now on repeat their random numbers.
  static void set_random_seed(uint64_t seed);

  // "CPU (2 threads), engine cpu, precision fp32". Fails if the settings cannot be met.
  static string Describe();
};

}  // namespace caffe
