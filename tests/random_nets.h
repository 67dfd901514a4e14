// Nets drawn at random from the kinds of blocks that passes and kernels treat specially.
#pragma once

#include <cstdint>
#include <string>

#include "caffe/net.hpp"

namespace doppio {

// It has new random data at each pass, an output "features", and a loss. It may write a database
// to the working directory.
std::string RandomNet(uint32_t seed);

// Fills the statistics of its BatchNorm layers, some of which are used as they are.
void GiveStatistics(caffe::Net<float>& net, uint32_t seed);

}  // namespace doppio
