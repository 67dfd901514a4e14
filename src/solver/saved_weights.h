// Telling which weights a file holds, so that a run neither resumes from another's nor replaces
// them.
#pragma once

#include <string>

#include "caffe/proto/caffe.pb.h"

namespace doppio {

// Of the layers' names and values, so it is the same in either format. Solver states store it.
uint64_t ChecksumOf(const caffe::NetParameter& weights);

// False also for a file that is missing or damaged.
bool HoldsWeights(const std::string& path, uint64_t checksum);

// The file with the weights that were saved with a state, which may have been moved or renamed with
// it. Fails if there are only others, unless those are accepted.
std::string FindWeights(const caffe::SolverState& state, const std::string& state_file,
                        bool accepts_edited);

}  // namespace doppio
