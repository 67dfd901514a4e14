// The commands of the caffe program that have files of their own, and what they share with it.
#pragma once

#include <gflags/gflags.h>

#include <string>
#include <vector>

#include "caffe/util/deploy.hpp"

DECLARE_string(model);
DECLARE_string(weights);
DECLARE_string(draw);

namespace doppio {

// The state and the input's shape that the flags ask for.
caffe::DeployOptions DeployOptionsOfFlags();

void Classify(const std::vector<std::string>& words);
void Summarize(caffe::Phase phase);

// The net as an SVG picture, from its inputs down.
std::string DrawNet(const caffe::Net<float>& net);

// For JSON and XML, which must be UTF-8: each byte that is not becomes text such as \xE9.
std::string AsUtf8(const std::string& bytes);

// "64 x 3 x 224 x 224"
std::string ShapeText(const caffe::Blob<float>& blob);

}  // namespace doppio
