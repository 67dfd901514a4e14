// What a built-in layer is: a row of a table, and a function that checks shapes and adds ops.
// That function runs for every plan. It fails with Require(), and the net says where.
#pragma once

#include <any>
#include <climits>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "caffe/proto/caffe.pb.h"
#include "core/blob_proto.h"
#include "core/error.h"
#include "core/random.h"
#include "data/source.h"
#include "layers/traits.h"
#include "ops/build.h"
#include "ops/clock.h"

namespace doppio {

// What a layer that works on the host is given for one pass.
struct HostPass {
  const caffe::LayerParameter& param;
  const std::vector<Blob*>& bottoms;
  std::optional<int64_t> first_item;  // Those of earlier batches, if the net has a data layer.
};

class LayerBuilder {
 public:
  using HostFeed = std::function<Batch(const HostPass&)>;
  // Receives the values and shapes of some tensors, after each forward pass.
  using Sink = std::function<void(const std::vector<const float*>&, const std::vector<Shape>&)>;

  LayerBuilder(Graph& graph, const caffe::LayerParameter& param, int index, Value clock)
      : graph(graph), param(param), tops(param.top_size()), clock(clock), index_(index) {}
  virtual ~LayerBuilder() = default;

  Graph& graph;
  const caffe::LayerParameter& param;  // Its `phase` is set.
  std::vector<Value> bottoms;
  std::vector<Value> tops;  // For the layer to set.
  Value clock;
  bool replaying = false;  // The pass repeats an earlier one, and must change nothing.

  // Matters only if a program changes a blob between the forward and the backward pass. A gradient
  // then reads each bottom and top as it is now, but for these: in place of the first it reads the
  // second's blob, or with null the value that it had. That is what Caffe's layer reads.
  std::vector<std::pair<Value, Value>> backward_reads;

  bool training() const { return param.phase() == caffe::TRAIN; }

  // `bottom "data" of shape [64, 3, 28, 28]`
  std::string Describe(int bottom) const;
  // An axis of a bottom, counted from the front. `field` is where it was written.
  int Axis(int64_t axis, const char* field = "axis", int bottom = 0) const;
  void RequireRank(int least, int most, int bottom = 0) const;
  void RequireSameShape(int bottom, int as = 0) const;
  // That `groups` divides the channels of bottom 0.
  void RequireGroups(int64_t channels, int64_t groups) const;

  // Fresh random values at each pass.
  Value Draw(const Shape& shape, const Distribution& distribution);
  // Indices that name this layer when they are out of range.
  IndexRule Indices(bool has_ignored = false, int ignored = 0) const;
  // Rows of table[rows, width] for all the values of `indices`, as [count, width].
  Value Rows(Value table, Value indices, const IndexRule& rule);

  // The layer's next blob. A statistic is one that the solver leaves alone.
  virtual Value Param(const char* name, const Shape& shape,
                      const caffe::FillerParameter& filler) = 0;
  virtual Value Statistic(const char* name, const Shape& shape,
                          const caffe::FillerParameter& filler = {}) = 0;

  // The blobs that it has so far at set-up, and later all.
  virtual int BlobCount() const = 0;

  // A top that holds whatever was last written to it, at first in this shape and from this filler.
  virtual Value WrittenTop(int top, const Shape& shape, const caffe::FillerParameter& filler) = 0;

  // The arrays of this pass's batch. `open` is called once.
  virtual std::vector<Value> Feed(const std::function<std::unique_ptr<Source>()>& open) = 0;
  // The same, where the batch is made on the host from the bottoms: see reads_on_host. Until the
  // first pass, its arrays have these shapes. `make` runs before the layer checks any new ones.
  virtual std::vector<Value> FeedFrom(HostFeed make, const std::vector<Shape>& shapes) = 0;
  virtual void Drain(const std::vector<Value>& values, Sink sink) = 0;

  // State that outlasts the pass: zero at first, and then what Carry() was given for it.
  virtual Value Carried(const Shape& shape) = 0;
  virtual void Carry(int state, Value next) = 0;

  // What make() returned when the net was set up.
  template <class Make>
  auto& Once(const Make& make) {
    if (!Memo().has_value()) Memo() = make();
    return std::any_cast<decltype(make())&>(Memo());
  }

  // Fails now if `labels` come straight from a data layer that is known to hold a bad one.
  virtual void CheckLabels(Value labels, const IndexRule& rule, int classes) = 0;

  // What programs see of the layer.
  virtual caffe::Layer<float>& Object() = 0;

  // Logs at set-up only.
  virtual void Warn(const std::string& text) = 0;

 private:
  virtual std::any& Memo() = 0;
  virtual const std::string& BottomName(int bottom) const = 0;

  int index_;
  int draws_ = 0;
};

constexpr int kMany = INT_MAX;
// Among fixed_bottoms: the layer checks indices, but a gradient that is asked of them is just 0.
constexpr int kLenientIndices = INT_MAX;

struct LayerType : LayerTraits {
  struct Range {
    int least, most;
    void Check(const char* what, int64_t count) const;
  };
  LayerType(const char* name, Range bottoms, Range tops, void (*lower)(LayerBuilder&),
            std::vector<int> fixed_bottoms = {}, const LayerTraits& traits = {})
      : LayerTraits(traits),
        name(name),
        bottoms(bottoms),
        tops(tops),
        lower(lower),
        fixed_bottoms(std::move(fixed_bottoms)) {}

  const char* name;
  Range bottoms, tops;
  void (*lower)(LayerBuilder&);
  // The bottoms that cannot have a gradient: labels, indices and selectors. -1 is the last.
  std::vector<int> fixed_bottoms;
};

// Null if there is none.
const LayerType* FindLayerType(const std::string& name);
std::vector<std::string> LayerTypeNames();

// 0, 1, ... plus `first`, along `axis` of `rank`.
Value Iota(Graph& graph, int64_t count, float first, int axis, int rank);

Value Filled(Graph& graph, const Shape& shape, float value);
Value Rectified(Graph& graph, Value x, float slope);
Value Transposed(Graph& graph, Value x, const std::vector<int>& order);

HostArray ArrayOf(const Shape& shape, const std::vector<float>& values);

// Whether a BatchNorm is NVCaffe's, with five blobs.
inline bool HasOwnScale(const caffe::BatchNormParameter& param) {
  return param.scale_bias() || param.has_scale_filler() || param.has_bias_filler();
}

// Whether a BatchNorm uses its stored statistics, and not those of the batch.
inline bool IsFrozen(const caffe::LayerParameter& layer) {
  const caffe::BatchNormParameter& param = layer.batch_norm_param();
  return param.has_use_global_stats() ? param.use_global_stats() : layer.phase() == caffe::TEST;
}

// Writes into layers the settings that follow from other layers of the net, in any phase.
void AddImpliedSettings(caffe::NetParameter& net);

// One table for each family.
std::vector<LayerType> ActivationLayers();
std::vector<LayerType> ArithmeticLayers();
std::vector<LayerType> ConvolutionLayers();
std::vector<LayerType> DataLayers();
std::vector<LayerType> DetectionLayers();
std::vector<LayerType> InputLayers();
std::vector<LayerType> LossLayers();
std::vector<LayerType> NormalizationLayers();
std::vector<LayerType> PoolingLayers();
std::vector<LayerType> RecurrentLayers();
std::vector<LayerType> RegionLayers();
std::vector<LayerType> ResizingLayers();
std::vector<LayerType> SelectionLayers();
std::vector<LayerType> ShapeLayers();

}  // namespace doppio
