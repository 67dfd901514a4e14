#include "layers/layer.h"

#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/shapes.h"

#include <map>
#include <numeric>

namespace doppio {
namespace {

const std::map<std::string, LayerType>& AllLayerTypes() {
  static const auto types = [] {
    std::map<std::string, LayerType> all;
    for (const auto family :
         {ActivationLayers, ArithmeticLayers, ConvolutionLayers, DataLayers, DetectionLayers,
          InputLayers, LossLayers, NormalizationLayers, PoolingLayers, RecurrentLayers,
          RegionLayers, ResizingLayers, SelectionLayers, ShapeLayers}) {
      for (const LayerType& type : family()) all.emplace(type.name, type);
    }
    return all;
  }();
  return types;
}

// "2", "at least 2" or "at most 2", for a count that is out of the range.
std::string BoundMissed(int64_t count, int least, int most) {
  if (least == most) return Str(least);
  return count < least ? Str("at least ", least) : Str("at most ", most);
}

}  // namespace

void LayerType::Range::Check(const char* what, int64_t count) const {
  if (count >= least && count <= most) return;
  Fail("it has ", count, " ", what, count == 1 ? "" : "s", ", but takes ",
       BoundMissed(count, least, most));
}

const LayerType* FindLayerType(const std::string& name) {
  const auto found = AllLayerTypes().find(name);
  return found != AllLayerTypes().end() ? &found->second : nullptr;
}

std::vector<std::string> LayerTypeNames() { return KeysOf(AllLayerTypes()); }

Value Iota(Graph& graph, int64_t count, float first, int axis, int rank) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), first);
  return graph.Constant(Shape(rank, 1).With(axis, count), values);
}

Value Filled(Graph& graph, const Shape& shape, float value) {
  return ApplyOver(graph, fn::Identity{}, {Scalar(graph, value, shape.rank())}, shape, shape);
}

Value Transposed(Graph& graph, Value x, const std::vector<int>& order) {
  Shape shape;
  for (const int axis : order) shape.push_back(x->shape[axis]);
  Value y = graph.NewTensor(shape);
  graph.Add(Transpose{order, x, y});
  return y;
}

HostArray ArrayOf(const Shape& shape, const std::vector<float>& values) {
  const auto* bytes = reinterpret_cast<const std::byte*>(values.data());
  return {shape, DType::kFloat, {bytes, bytes + values.size() * sizeof(float)}};
}

std::string LayerBuilder::Describe(int bottom) const {
  return Str("bottom ", Quoted(BottomName(bottom)), " of shape ", bottoms[bottom]->shape);
}

int LayerBuilder::Axis(int64_t axis, const char* field, int bottom) const {
  const int rank = bottoms[bottom]->rank();
  if (axis < -rank || axis >= rank) {
    Fail(field, ": ", axis, " is not among the ", rank, " axes of ", Describe(bottom),
         "; axes count from 0, or back from -1");
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

void LayerBuilder::RequireRank(int least, int most, int bottom) const {
  const int rank = bottoms[bottom]->rank();
  if (rank >= least && rank <= most) return;
  Fail(Describe(bottom), " must have ", BoundMissed(rank, least, most),
       " axes; put a Reshape layer before this one");
}

void LayerBuilder::RequireSameShape(int bottom, int as) const {
  if (bottoms[bottom]->shape == bottoms[as]->shape) return;
  Fail(Describe(bottom), " differs from ", Describe(as), "; their shapes must be equal");
}

void LayerBuilder::RequireGroups(int64_t channels, int64_t groups) const {
  Require(groups > 0 && channels % groups == 0, Describe(0), " has ", channels,
          " channels, which group: ", groups, " does not divide; choose a divisor");
}

Value LayerBuilder::Draw(const Shape& shape, const Distribution& distribution) {
  // The low bits tell the layers apart, and the high ones the draws of one layer.
  const uint32_t stream = static_cast<uint32_t>(index_) + (static_cast<uint32_t>(draws_++) << 20);
  Value y = graph.NewTensor(shape);
  graph.Add(Random{distribution, stream, clock, y});
  return y;
}

IndexRule LayerBuilder::Indices(bool has_ignored, int ignored) const {
  return {index_, has_ignored, ignored};
}

Value LayerBuilder::Rows(Value table, Value indices, const IndexRule& rule) {
  Value y = graph.NewTensor({indices->count(), table->shape[1]});
  graph.Add(Gather{rule, table, Reshaped(graph, indices, {indices->count()}), clock, y});
  return y;
}

}  // namespace doppio
