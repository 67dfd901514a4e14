// RNN and LSTM. The products of all the steps' inputs come first, and then one op takes the steps.
#include "layers/layer.h"
#include "ops/recurrence.h"

namespace doppio {
namespace {

Value Times(Graph& graph, Value a, Value b) { return Apply(graph, fn::Multiply{}, {a, b}); }

// One step of an LSTM, as element-wise ops, since here the gradient flows through c too.
void LowerLstmUnit(LayerBuilder& layer) {
  Graph& graph = layer.graph;
  layer.RequireRank(3, 3);
  const Shape& shape = layer.bottoms[0]->shape;
  Require(shape[0] == 1 && layer.bottoms[1]->shape == shape.With(2, 4 * shape[2]) &&
              layer.bottoms[2]->shape == shape.Sub(0, 2),
          "its bottoms must be [1, N, H], [1, N, 4H] and [1, N], but are ", layer.Describe(0), ", ",
          layer.Describe(1), " and ", layer.Describe(2));
  const std::vector<Value> z = Cut(graph, layer.bottoms[1], 2, std::vector<int64_t>(4, shape[2]));
  const auto gate = [&](int k) { return Apply(graph, fn::Sigmoid{}, {z[k]}); };
  Value earlier = Times(graph, layer.bottoms[0], Aligned(graph, layer.bottoms[2], 0, 3));
  Value kept = Times(graph, gate(LstmCell::kForget), earlier);
  Value candidate = Apply(graph, fn::TanH{}, {z[LstmCell::kCandidate]});
  Value c = Plus(graph, kept, Times(graph, gate(LstmCell::kInput), candidate));
  Value squashed = Apply(graph, fn::TanH{}, {c});
  layer.tops = {c, Times(graph, gate(LstmCell::kOutput), squashed)};
}

Value Weights(LayerBuilder& layer, int64_t outputs, int64_t inputs) {
  return layer.Param("weights", {outputs, inputs}, layer.param.recurrent_param().weight_filler());
}

Value Bias(LayerBuilder& layer, int64_t outputs) {
  return layer.Param("bias", {outputs}, layer.param.recurrent_param().bias_filler());
}

// x * W^T with new weights, where the axes of x from `axis` on are taken as one.
Value Projected(LayerBuilder& layer, Value x, int axis, int64_t outputs) {
  Value rows = Reshaped(layer.graph, x, {x->shape.Count(0, axis), x->shape.Count(axis)});
  return Product(layer.graph, rows, false, Weights(layer, outputs, rows->shape[1]), true);
}

// No gradient flows to the first state.
Value GivenState(LayerBuilder& layer, int bottom, const Shape& shape) {
  Require(layer.bottoms[bottom]->shape == Shape{1} + shape, "the first state, ",
          layer.Describe(bottom), ", must have shape ", Shape{1} + shape);
  return Reshaped(layer.graph, WithBarrier(layer.graph, layer.bottoms[bottom], false), shape);
}

// What RNN and LSTM share: z = Wx x + b + Ws static + Wh (cont * h) at each step, from which the
// cell makes the next state. Returns every h, as [T * N, H].
Value Recur(LayerBuilder& layer, CellKind cell) {
  Graph& graph = layer.graph;
  const caffe::RecurrentParameter& param = layer.param.recurrent_param();
  layer.RequireRank(2, kMaxAxes);
  const Shape& x = layer.bottoms[0]->shape;
  Require(param.num_output() > 0, "num_output is missing or 0; set it in recurrent_param");
  Require(x[0] > 0 && layer.bottoms[1]->shape == x.Sub(0, 2), "the sequence flags, ",
          layer.Describe(1), ", must have the [T, N] of ", layer.Describe(0));
  const int states = cell == CellKind::kLstm ? 2 : 1;
  const int exposed = param.expose_hidden() ? states : 0;
  const int statics = layer.param.bottom_size() - 2 - exposed;
  Require((statics == 0 || statics == 1) && layer.param.top_size() == 1 + exposed, "with ",
          "expose_hidden: ", exposed > 0 ? "true" : "false", " it takes ", 2 + exposed, " or ",
          3 + exposed, " bottoms, and ", 1 + exposed, " tops");

  const int64_t streams = x[1], units = param.num_output(), width = GateCount(cell) * units;
  Recurrence op{{.cell = cell, .units = static_cast<int>(units), .cont = layer.bottoms[1]}};
  op.x = Projected(layer, layer.bottoms[0], 2, width);
  op.bias = Aligned(graph, Bias(layer, width), 1, 2);
  if (statics == 1) {
    Value fixed = layer.bottoms[2];
    Require(fixed->rank() > 0 && fixed->shape[0] == streams, "the static input, ",
            layer.Describe(2), ", must have a row for each of the ", streams, " streams");
    op.bias = Plus(graph, Projected(layer, fixed, 1, width), op.bias);
  }
  op.w = Weights(layer, width, units);
  const Shape state{streams, units};
  for (int i = 0; i < states; ++i) {
    op.first[i] = exposed > 0 ? GivenState(layer, 2 + statics + i, state) : layer.Carried(state);
    op.last[i] = graph.NewTensor(state);
  }
  op.y = graph.NewTensor({x.Count(0, 2), units});
  graph.Add(op);
  for (int i = 0; i < states; ++i) {
    if (exposed > 0) {
      layer.tops[1 + i] = Aligned(graph, WithBarrier(graph, op.last[i], false), 1, 3);
    } else {
      layer.Carry(i, op.last[i]);
    }
  }
  return op.y;
}

void SetOutput(LayerBuilder& layer, Value rows) {
  layer.tops[0] = Reshaped(layer.graph, rows, layer.bottoms[1]->shape + Shape{rows->shape[1]});
}

void LowerLstm(LayerBuilder& layer) { SetOutput(layer, Recur(layer, CellKind::kLstm)); }

// h = tanh(z), and the output is tanh(Wo h + bo).
void LowerRnn(LayerBuilder& layer) {
  Value h = Recur(layer, CellKind::kRnn);
  const int64_t units = h->shape[1];
  Value weights = Weights(layer, units, units);
  Value z = Product(layer.graph, h, false, weights, true, Bias(layer, units));
  SetOutput(layer, Apply(layer.graph, fn::TanH{}, {z}));
}

}  // namespace

std::vector<LayerType> RecurrentLayers() {
  return {
      {"LSTM", {2, 5}, {1, 3}, LowerLstm, {1}, {.gives_all_diffs = true}},
      {"RNN", {2, 4}, {1, 2}, LowerRnn, {1}, {.gives_all_diffs = true}},
      {"LSTMUnit", {3, 3}, {2, 2}, LowerLstmUnit, {2}},
  };
}

}  // namespace doppio
