#include "caffe/util/assemble.hpp"

#include "formats/files.h"

namespace caffe {

NetParameter ParseNetText(const string& name, const string& text) {
  return doppio::ParseNet(name, text).param;
}

NetParameter ReadLayerWeights(const string& name, const string* bytes) {
  return bytes != nullptr ? doppio::ParseWeights(name, *bytes) : doppio::ReadWeights(name);
}

shared_ptr<Net<float>> MakeQuietNet(const NetParameter& param) {
  doppio::NetDefinition definition = doppio::DefineNet(param);
  definition.is_quiet = true;
  return std::make_shared<Net<float>>(std::move(definition));
}

}  // namespace caffe
