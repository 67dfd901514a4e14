// Layers that are written in Python.
#pragma once

#include "held.h"

namespace doppio::python {

// Null if the built-in Proposal is to stand in.
shared_ptr<caffe::Layer<float>> NewPythonLayer(const caffe::LayerParameter& param);

// Other threads reach the blobs of a net's Python layers through the net, under its lock.
void ShareStateLockWithLayers(const Held<Net>& net);

// The object that does a layer's work, or null for another kind of layer.
const nb::object* PythonObjectOf(const caffe::Layer<float>& layer);

}  // namespace doppio::python
