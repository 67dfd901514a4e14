// For bindings that put a net together themselves, as Python's caffe.dnn does.
#pragma once

#include <functional>

#include "caffe/net.hpp"

namespace caffe {

// A prototxt's text, in today's format. `name` stands for it in messages.
NetParameter ParseNetText(const string& name, const string& text);

// Each layer's name and blobs, from a caffemodel's bytes or, if those are null, from the file.
NetParameter ReadLayerWeights(const string& name, const string* bytes);

// Logs nothing as it is set up.
shared_ptr<Net<float>> MakeQuietNet(const NetParameter& param);

// Calls `work` in GPU mode, and then gives the thread its own settings back.
void RunOnGpu(const string& precision, const std::function<void()>& work);

}  // namespace caffe
