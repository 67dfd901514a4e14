// The library's messages, for programs that choose what to show.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "caffe/error.hpp"

namespace caffe {

// `; did you mean "solver"?` for the nearest known word, or nothing if none is near.
std::string Suggestion(const std::string& word, const std::vector<std::string>& known);

// The lines that Caffe::DeviceQuery logs.
std::vector<std::string> DescribeGpu();

// Whether making a net and loading its weights are logged, as they are by default.
std::atomic<bool>& LogsSetUp();

}  // namespace caffe
