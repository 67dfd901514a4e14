// What Caffe::set_mode and the like have chosen for a thread. engines/settings.cpp keeps it.
#pragma once

#include "caffe/common.hpp"
#include "ops/engine.h"

namespace doppio {

struct Settings {
  caffe::Caffe::Brew mode = caffe::Caffe::CPU;
  int device = 0;
  std::string engine, precision;
  Engine* chosen = nullptr;  // That of the others, once CurrentEngine() has found it.
};

Settings& ThreadSettings();

}  // namespace doppio
