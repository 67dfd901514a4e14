// A net as users see it: layers, named blobs and parameters. Plans are made from this.
#pragma once

#include <map>
#include <optional>

#include "caffe/layer.hpp"
#include "core/blob_proto.h"
#include "core/storage.h"
#include "formats/files.h"
#include "layers/layer.h"

namespace doppio {

// An array that a layer keeps beside its blobs.
struct StoredArray {
  Shape shape;
  DType type = DType::kFloat;
  std::shared_ptr<Storage> storage = std::make_shared<Storage>();
};

struct Node {
  std::shared_ptr<caffe::Layer<float>> layer;
  const LayerType* type = nullptr;
  std::string place;  // `train.prototxt:57: layer "conv2" (Convolution): `

  std::vector<int> bottoms, tops;   // In Model::blobs. A loss may have the nameless top -1.
  std::vector<float> loss_weights;  // Of each top.
  std::vector<bool> flows;          // Whether each bottom gets a gradient from this layer.
  std::vector<int> learnables;      // For each of the layer's blobs, in Model::learnables.

  // What LayerBuilder keeps for the layer.
  std::unique_ptr<Source> source;
  LayerBuilder::HostFeed host_feed;
  int host_bottom = 0;
  std::vector<StoredArray> feeds, carried, drained;
  LayerBuilder::Sink sink;
  std::any memo;

  const caffe::LayerParameter& param() const { return layer->layer_param(); }
  bool IsFixed(int bottom) const;  // See LayerType::fixed_bottoms.
  void SetFeeds(const Batch& batch, Device* device);

  // Runs `work`, and puts the place before any error.
  void Guard(const std::function<void()>& work) const;
};

struct NamedBlob {
  std::string name;
  std::shared_ptr<Blob> blob = std::make_shared<Blob>();
  int first_writer = 0, last_writer = 0, last_reader = -1;  // In Model::nodes.
  bool is_output = false;
  bool is_written = false;  // By the program: the top of an Input, say.
  bool has_gradient = false;
  float loss_weight = 0;
  std::array<bool, 2> pinned{};  // By Blob::Part: it has been asked for, so each pass stores it.
};

// A parameter, however many layers share it.
struct Learnable {
  std::shared_ptr<Blob> blob;
  int owner = 0;  // In Model::nodes.
  const char* role = "";
  std::optional<float> lr_mult, decay_mult;
  bool is_statistic = false;
  bool starts_at_zero = false;  // By its filler.
  uint64_t first_version = 0;   // Of its storage, before anything was loaded or learned.

  float rate_factor() const { return is_statistic ? 0 : lr_mult.value_or(1); }
};

struct Model {
  // Filters the layers by the definition's state, inserts Splits, and joins layers by their blobs.
  explicit Model(NetDefinition definition);

  // Settles Node::flows and NamedBlob::has_gradient, once the parameters are known.
  void RouteGradients();

  // Makes a layer's next blob, or shares the one that has its ParamSpec's name.
  void AddParam(int node, const char* role, const Shape& shape,
                const caffe::FillerParameter& filler, bool is_statistic);

  caffe::NetParameter settings;  // Without the layers.
  std::vector<Node> nodes;
  std::vector<NamedBlob> blobs;
  std::vector<int> inputs, outputs;
  std::vector<Learnable> learnables;
  std::map<std::string, int> shared_params;
  std::shared_ptr<Storage> clock = std::make_shared<Storage>(sizeof(Clock));
  uint64_t seed = NextSeed();

  // Each data layer has its own random numbers.
  uint64_t SourceSeed(int node) const { return seed + node + 1; }
};

}  // namespace doppio
