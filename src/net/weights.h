// A Model's parameters, to and from files and other Models. Layers are matched by name.
#pragma once

#include "net/model.h"

namespace doppio {

// Returns how many layers with parameters were found. If it fails, nothing has changed.
int LoadWeights(Model& model, const caffe::NetParameter& weights, const std::string& file);

// Fails because no layer of `weights` is in the model.
[[noreturn]] void RefuseWeights(const Model& model, const caffe::NetParameter& weights,
                                const std::string& file);

// For each of the model's learnables, the source's blob, if it has one. Fails if they differ in
// shape.
std::map<int, const Blob*> MatchWeights(const Model& model, const Model& source);
void ShareWeights(Model& model, const Model& source);

// HDF5 files hold a shared blob under its owner alone.
caffe::NetParameter SaveWeights(const Model& model, bool with_diffs, bool owners_only);

// Of layers that no file had weights for, and frozen BatchNorms that have seen no data.
void WarnOfMissingWeights(const Model& model, bool were_loaded);

}  // namespace doppio
