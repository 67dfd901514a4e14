// The steps by which Deploy() rewrites a net's definition.
#pragma once

#include <string>
#include <vector>

#include "caffe/util/deploy.hpp"
#include "core/shape.h"
#include "formats/files.h"

namespace doppio {

// All of them.
NetDefinition ReadDeployed(const std::string& file, const caffe::DeployOptions& options);

// Where no source is left, as in a file for TRAIN alone or with stages, the last ones serve anyway.
void EnsureSource(caffe::NetParameter& net);

// Turns a data layer into an Input of the same shapes. If its data cannot be read, an item has the
// shape `given`, or else that which the layer's settings tell.
void MakeInput(caffe::LayerParameter& layer, const caffe::NetState& state, const Shape& given,
               const std::string& place);

// Gives an Input the shape that was asked for, and has its preprocessing lead there: a square crop
// keeps its share of the image, and otherwise the whole image is stretched.
void SetItemShape(caffe::LayerParameter& input, const Shape& item, const std::string& place);

// Of the layers that stay, keeps those that lead to an output or to the scores of a heaviest loss.
void DropLosses(NetDefinition& net, std::vector<bool>& stays);

}  // namespace doppio
