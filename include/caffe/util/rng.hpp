// Generators for the standard library's distributions and shuffles.
#pragma once

#include <random>

#include "caffe/util/math_functions.hpp"

namespace caffe {

using rng_t = std::mt19937;

class Caffe::RNG {
 public:
  explicit RNG(unsigned int seed = std::random_device()()) : generator_(seed) {}
  void* generator() { return &generator_; }  // An rng_t.

 private:
  rng_t generator_;
};

// Each call seeds it anew, so that it follows Caffe::set_random_seed.
inline rng_t* caffe_rng() {
  thread_local rng_t generator;
  generator.seed(caffe_rng_rand());
  return &generator;
}

template <class Iterator, class Generator = rng_t>
void shuffle(Iterator begin, Iterator end, Generator* generator = caffe_rng()) {
  std::shuffle(begin, end, *generator);
}

}  // namespace caffe
