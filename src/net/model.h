// A net as users see it: layers, named blobs and parameters. Plans are made from this.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "caffe/layer.hpp"
#include "core/blob_proto.h"
#include "core/storage.h"
#include "formats/files.h"
#include "layers/layer.h"

namespace doppio {

class Group;

struct LayerRange {
  int begin = 0, end = 0;
  bool empty() const { return begin == end; }
  bool contains(int node) const { return begin <= node && node < end; }
};

// An array that a layer keeps beside its blobs.
struct StoredArray {
  Shape shape;
  DType type = DType::kFloat;
  std::shared_ptr<Storage> storage = std::make_shared<Storage>();
};

struct Node {
  std::shared_ptr<caffe::Layer<float>> layer;
  const LayerType* type = nullptr;  // Null for an opaque layer: one that runs its own code.
  std::string place;                // `train.prototxt:57: layer "conv2" (Convolution): `

  // For messages: the names in the user's file, where param() has those of inserted Splits' tops.
  std::vector<std::string> bottom_names;
  std::vector<int> bottoms, tops;  // In Model::blobs.
  std::vector<Blob*> bottom_blobs, top_blobs;
  std::vector<float> loss_weights;  // Of each top.
  std::vector<bool> flows;          // Whether each bottom gets a gradient from this layer.
  std::vector<int> learnables;      // For each of the layer's blobs, in Model::learnables.
  std::vector<std::shared_ptr<Blob>> params;  // The layer's blobs, when those were last looked at.
  std::vector<Shape> param_shapes;         // As they were set up. A program may reshape the blobs.
  std::vector<StoredArray> saved_bottoms;  // As its last forward pass had them, once that is open.

  bool runs_backward = false;

  // What LayerBuilder keeps for the layer.
  std::unique_ptr<Source> source;
  int64_t batches = 0;                      // Read from the source so far.
  std::shared_ptr<const Sequence> pairing;  // If other data layers are in step with it.
  bool pads_labels = false;                 // Plans may have them with their padding: see Batch.
  Shape unpadded_labels;
  LayerBuilder::HostFeed host_feed;
  std::vector<StoredArray> feeds, carried, drained;
  LayerBuilder::Sink sink;
  std::any memo;

  const caffe::LayerParameter& param() const { return layer->layer_param(); }
  bool is_opaque() const { return type == nullptr; }
  bool IsFixed(int bottom) const;  // See LayerType::fixed_bottoms.
  bool IsView() const;             // See Views.
  bool HasAssignedParams() const { return layer->blobs() != params; }
  void SetFeeds(const Batch& batch, Device* device);

  void Guard(const std::function<void()>& work) const { WithPlace(place, work); }
};

struct NamedBlob {
  std::string name;
  std::shared_ptr<Blob> blob = std::make_shared<Blob>();
  int first_writer = 0, last_writer = 0;     // In Model::nodes.
  std::vector<std::pair<int, int>> readers;  // Each node and bottom, in order.
  std::array<int, 2> base{};  // By Blob::Part, the blob whose memory it shares, or itself.
  int last_use = -1;          // In a base, the last reader of any blob that shares its data.
  bool is_output = false;
  bool is_written = false;  // Not by a plan: the top of an Input, a Parameter or an opaque layer.
  float loss_weight = 0;
  size_t weighted_bytes = 0;     // The size of its diff when that was filled with the loss weight.
  std::array<bool, 2> pinned{};  // By Blob::Part: it has been asked for, so each pass stores it.

  int last_reader() const { return readers.empty() ? -1 : readers.back().first; }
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

  // What a solver last took from it, if any: the diff, or under SGD the history, which is the same
  // and is copied to the diff only when that is asked for.
  std::shared_ptr<Storage> last_step;

  float rate_factor() const { return is_statistic ? 0 : lr_mult.value_or(1); }
};

// Whether its include and exclude rules keep a layer in a net of that state.
bool Stays(const caffe::LayerParameter& layer, const caffe::NetState& state);

std::string DescribeBadIndex(const Fault& fault);

struct Model {
  // Filters the layers by the definition's state, inserts Splits, and joins layers by their blobs.
  Model(NetDefinition definition, caffe::Layer<float>* standalone);

  // Settles Node::flows, once the parameters are known.
  void RouteGradients();
  // Whether a gradient comes to a blob from the first layer that reads it from `node` on.
  bool GetsGradient(int blob, int node) const;
  // Whether a built-in layer of the range has a gradient to compute.
  bool ComputesGradients(LayerRange range) const;

  // Whether no layer that reads a blob would mind rows of -1 at its end in a plan.
  bool ReadersSkipPadding(int blob) const;

  int BaseOf(int blob, Blob::Part part) const { return blobs[blob].base[part]; }
  const std::shared_ptr<Storage>& StorageOf(int blob, Blob::Part part) const {
    return blobs[blob].blob->storage(part);
  }

  // Makes a layer's next blob, or shares the one that has its ParamSpec's name.
  void AddParam(int node, const char* role, const Shape& shape,
                const caffe::FillerParameter& filler, bool is_statistic);
  // The same for a blob that the layer has made. Returns whether it is the first of its name.
  bool AdoptParam(int node, const char* role, bool is_statistic);
  // For the blobs that a program has since put in a layer.
  void TakeAssignedParams(int node);
  // Gives each diff its Learnable::last_step, now or when it is first asked for.
  void PutStepsInDiffs(bool lazily) const;

  caffe::NetParameter settings;  // Without the layers.
  std::vector<Node> nodes;
  std::vector<NamedBlob> blobs;
  std::vector<int> inputs, outputs;
  std::deque<Learnable> learnables;
  // As in Caffe, a solver updates only these first ones, and none that a program has assigned.
  int own_learnables = 0;
  std::map<std::string, int> shared_params;
  mutable std::map<std::tuple<int, int, Blob::Part>, std::vector<int>> computed_blobs;  // A cache.
  bool has_solver = false;
  bool is_quiet = false;                       // As in its definition.
  mutable bool has_unchecked_weights = false;  // Loaded since WarnOfMissingWeights() last ran.
  std::shared_ptr<Storage> clock = std::make_shared<Storage>(sizeof(Clock));
  // The loss of the plans that have run so far in this pass.
  std::shared_ptr<Storage> partial_loss = std::make_shared<Storage>(sizeof(float));
  std::shared_ptr<Storage> loss_scale;  // Once it has trained in fp16.
  uint64_t seed = NextSeed();           // Of the data.
  uint64_t draw_seed = seed;            // Of Dropout and the like.
  caffe::Layer<float>* standalone;      // The layer on its own whose net this is, if any.

  // The ranks that train it together, if there are any. They have the same seed.
  std::shared_ptr<Group> group;
  int rank = caffe::Caffe::solver_rank(), ranks = caffe::Caffe::solver_count();  // Without one.

  // Each data layer has its own random numbers, unless it is paired.
  Order OrderOf(int node) const;
  // Of the ops, which differs from rank to rank.
  uint64_t ClockSeed() const;
};

}  // namespace doppio
