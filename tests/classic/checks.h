// For the two programs here, which do without GoogleTest since it needs more than C++11.
#pragma once

#include "caffe/caffe.hpp"

#define EXPECT_VALUES(pointer, ...) ExpectValues(__LINE__, pointer, {__VA_ARGS__})

inline void ExpectValues(int line, const float* values, const std::vector<float>& expected) {
  for (size_t i = 0; i < expected.size(); ++i)
    CHECK_LE(std::abs(values[i] - expected[i]), 1e-5)
        << values[i] << " at " << i << ", on line " << line;
}

template <class Action>
void ExpectError(const std::string& words, Action action) {
  std::string message = "no error";
  try {
    action();
  } catch (const caffe::Error& error) {
    message = error.what();
  }
  CHECK_NE(message.find(words), std::string::npos) << message;
}

// A blob of that shape, with the values 1, 2, 3 and so on.
struct Counting : caffe::Blob<float> {
  explicit Counting(const std::vector<int>& shape) : caffe::Blob<float>(shape) {
    std::iota(mutable_cpu_data(), mutable_cpu_data() + count(), 1.0F);
  }
};
