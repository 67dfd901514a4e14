// Nets.
#include <nanobind/stl/pair.h>

#include "caffe/util/deploy.hpp"
#include "caffe/util/net_call.hpp"
#include "python_layer.h"

namespace doppio::python {
namespace {

using namespace nb::literals;
using Rows = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;

vector<Held<Blob>> HoldAll(const Held<Net>& net, const vector<shared_ptr<Blob>>& blobs,
                           const shared_ptr<void>& owner = nullptr) {
  vector<Held<Blob>> held;
  held.reserve(blobs.size());
  for (const auto& blob : blobs) held.push_back({owner, blob, net.state_lock});
  return held;
}

// Each layer's Python object, or else its type and blobs.
nb::list Layers(const Held<Net>& self) {
  nb::list layers;
  for (const auto& layer : self.Get().layers()) {
    const nb::object* python = PythonObjectOf(*layer);
    layers.append(python != nullptr ? *python
                                    : nb::make_tuple(layer->type(), HoldAll(self, layer->blobs())));
  }
  return layers;
}

// The net copies the rows as it needs them, so the caller keeps the arrays.
void SetInputArrays(const Held<Net>& self, const Rows& data, const Rows& labels) {
  self.Run([&](Net& net) {
    for (const auto& layer : net.layers()) {
      auto* memory = dynamic_cast<caffe::MemoryDataLayer<float>*>(layer.get());
      if (memory == nullptr) continue;
      const vector<int64_t> row{memory->channels(), memory->height(), memory->width()};
      if (data.ndim() != 4 || !std::equal(row.begin(), row.end(), data.shape_ptr() + 1)) {
        throw Error("the data must have shape (rows, " + std::to_string(row[0]) + ", " +
                    std::to_string(row[1]) + ", " + std::to_string(row[2]) + ")");
      }
      if (labels.size() != data.shape(0)) throw Error("there must be one label for each row");
      return memory->Reset(data.data(), labels.data(), static_cast<int>(labels.size()));
    }
    throw Error("set_input_arrays needs a net with a MemoryData layer");
  });
}

Held<Net> Deployed(const string& file, int level, const vector<string>& stages,
                   const vector<int>& shape, bool drops_losses) {
  caffe::DeployOptions options;
  if (level != 0) options.state.set_level(level);
  options.state.mutable_stage()->Add(stages.begin(), stages.end());
  options.shape = shape;
  if (drops_losses) options.losses = caffe::DeployOptions::kDrop;
  return HoldNet(Construct([&] { return caffe::Deploy(file, options); }));
}

nb::list LayerParams(const Held<Net>& self) {
  nb::list params;
  for (const auto& layer : self.Get().layers())
    params.append(Bytes(layer->layer_param().SerializeAsString()));
  return params;
}

nb::bytes WithQuantizers(const Held<Net>& self) {
  caffe::NetParameter param;
  {
    const WithoutGil released;
    param = caffe::WithQuantizers(self.Get());
  }
  return Bytes(param.SerializePartialAsString());
}

// Sets some blobs' data or diffs, runs the pass, and gives views of others, all as one call.
nb::list RunPass(const Held<Net>& self, bool is_backward, int start, int end,
                 const vector<std::pair<int, Rows>>& inputs, const vector<int>& results) {
  const Blob::Part part = is_backward ? Blob::kDiff : Blob::kData;
  Net& net = self.Get();
  vector<Lease> leases;
  {
    const WithoutGil released;
    caffe::NetCall call(net);
    for (const auto& [blob, values] : inputs) {
      if (std::cmp_not_equal(values.size(), net.blobs().at(blob)->count()))
        throw Error("another thread has reshaped blob " + net.blob_names()[blob] +
                    " during this call");
    }
    if (!is_backward && !inputs.empty()) call.PrepareForward(start, end);
    for (const auto& [blob, values] : inputs) call.Set(blob, part, values.data());
    is_backward ? net.BackwardFromTo(start, end) : net.ForwardFromTo(start, end, nullptr);
    for (const int blob : results)
      leases.push_back({call.Result(blob, part), net.blobs()[blob]->shape()});
  }
  nb::list views;
  for (Lease& lease : leases) views.append(NumpyView(std::move(lease)));
  return views;
}

nb::object Atomically(const Held<Net>& self, const nb::object& work) {
  const WithoutGil released;
  const caffe::NetCall call(self.Get());
  const WithGil gil;
  return CallPython(work, nb::tuple());
}

void SetLayerBlobs(const Held<Net>& self, int layer, const vector<Held<Blob>>& held) {
  vector<shared_ptr<Blob>> blobs;
  blobs.reserve(held.size());
  for (const Held<Blob>& blob : held) {
    if (blob.owner || !blob.object)
      throw Error("a blob between layers cannot be a parameter; copy its values");
    blobs.push_back(blob.object);
  }
  self.Run([&](Net& net) {
    caffe::NetCall call(net);
    net.layers().at(layer)->blobs().swap(blobs);
    try {
      call.FollowAssignedParams();
    } catch (const Error&) {
      net.layers()[layer]->blobs().swap(blobs);
      throw;
    }
  });
}

}  // namespace

Held<Net> HoldNet(shared_ptr<Net> net, shared_ptr<void> solver) {
  const void* state_lock = caffe::NetCall::StateLockOf(*net);
  Held<Net> held{std::move(solver), std::move(net), state_lock};
  ShareStateLockWithLayers(held);
  return held;
}

void BindNet(nb::module_& module) {
  using Self = const Held<Net>&;
  nb::class_<Held<Net>>(module, "NativeNet")
      .def(nb::new_([](const string& file, int phase, int level, const vector<string>& stages) {
        if (!caffe::Phase_IsValid(phase))
          throw Error("the phase must be caffe.TRAIN or caffe.TEST");
        return HoldNet(Construct([&] {
          return std::make_shared<Net>(file, static_cast<caffe::Phase>(phase), level, &stages);
        }));
      }))
      .def_static("deployed", Deployed)
      .def("layer_params", LayerParams)
      .def("with_quantizers", WithQuantizers)
      .def("name", Getter(&Net::name))
      .def("layer_names", Getter(&Net::layer_names))
      .def("blob_names", Getter(&Net::blob_names))
      .def("blob_loss_weights", Getter(&Net::blob_loss_weights))
      .def("inputs", Getter(&Net::input_blob_indices))
      .def("outputs", Getter(&Net::output_blob_indices))
      .def("bottom_ids", Getter(&Net::bottom_ids))
      .def("top_ids", Getter(&Net::top_ids))
      .def("blobs",
           [](Self self) {
             return HoldAll(self, self.Get().blobs(), std::make_shared<Held<Net>>(self));
           })
      .def("layers", Layers)
      .def("set_layer_blobs", SetLayerBlobs)
      .def("run_pass", RunPass)
      .def("atomically", Atomically)
      .def("forward", Method(static_cast<float (Net::*)(int, int)>(&Net::ForwardFromTo)))
      .def("backward", Method(&Net::BackwardFromTo))
      .def("reshape", Method(&Net::Reshape))
      .def("clear_param_diffs", Method(&Net::ClearParamDiffs))
      .def("copy_from",
           [](Self self, const string& file) {
             self.Run([&](Net& net) { net.CopyTrainedLayersFrom(file); });
           })
      .def("warn_of_missing_weights", [](Self self) { self.Run(&Net::WarnOfMissingWeights); })
      .def("share_with",
           [](Self self, Self other) { self.Run(&Net::ShareTrainedLayersWith, &other.Get()); })
      .def("save",
           [](Self self, const string& file) {
             self.Run([&](Net& net) {
               caffe::NetParameter weights;
               net.ToProto(&weights);
               caffe::WriteProtoToBinaryFile(weights, file);
             });
           })
      .def("save_hdf5", [](Self self, const string& file) { self.Run(&Net::ToHDF5, file, false); })
      .def("set_input_arrays", SetInputArrays, "data"_a.noconvert(), "labels"_a.noconvert())
      .def("add_hook", [](Self self, int moment, nb::object hook) {
        self.Run(&Net::AddHook, static_cast<Net::Moment>(moment), Callback(std::move(hook)));
      });
}

}  // namespace doppio::python
