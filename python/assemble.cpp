// The parts from which caffe.dnn puts its nets together.
#include "caffe/util/assemble.hpp"

#include <nanobind/stl/optional.h>

#include "held.h"

namespace doppio::python {
namespace {

using namespace nb::literals;

string StringOf(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::bytes ParseNet(const string& name, const nb::bytes& text) {
  return Bytes(caffe::ParseNetText(name, StringOf(text)).SerializePartialAsString());
}

// The name and blobs of each layer that has any.
nb::list ReadWeights(const string& name, const std::optional<nb::bytes>& content) {
  const string bytes = content ? StringOf(*content) : "";
  vector<std::pair<string, vector<Held<Blob>>>> layers;
  {
    const WithoutGil released;
    caffe::NetParameter weights = caffe::ReadLayerWeights(name, content ? &bytes : nullptr);
    for (caffe::LayerParameter& stored : *weights.mutable_layer()) {
      if (stored.blobs().empty()) continue;
      const caffe::LayerParameter layer = std::move(stored);  // Its memory serves the next blobs.
      vector<Held<Blob>>& blobs = layers.emplace_back(layer.name(), 0).second;
      for (const caffe::BlobProto& blob : layer.blobs()) {
        blobs.push_back({.object = std::make_shared<Blob>()});
        blobs.back().object->FromProto(blob);
      }
    }
  }
  nb::list result;
  for (const auto& [layer, blobs] : layers) result.append(nb::make_tuple(Bytes(layer), blobs));
  return result;
}

Held<Net> QuietNet(const nb::bytes& bytes) {
  caffe::NetParameter param;
  if (!param.ParsePartialFromString(StringOf(bytes))) throw Error("that is not a NetParameter");
  return HoldNet(Construct([&] { return caffe::MakeQuietNet(param); }));
}

nb::object RunOnGpu(const string& precision, const nb::object& work) {
  nb::object result;
  caffe::RunOnGpu(precision, [&] { result = work(); });
  return result;
}

}  // namespace

void BindAssemble(nb::module_& module) {
  module.def("parse_net", ParseNet)
      .def("read_weights", ReadWeights, "name"_a, "content"_a.none())
      .def("quiet_net", QuietNet)
      .def("run_on_gpu", RunOnGpu);
}

}  // namespace doppio::python
