// RNN and LSTM, unrolled over their time steps. A state is a matrix with a row for each stream.
#include "layers/layer.h"

namespace doppio {
namespace {

Value Times(Graph& graph, Value a, Value b) { return Apply(graph, fn::Multiply{}, {a, b}); }

// One step of an LSTM, from the gates i, f, o and g side by side in z. Returns {h, c}.
std::vector<Value> LstmStep(Graph& graph, Value z, Value c, Value cont) {
  const std::vector<Value> gates = Cut(graph, z, 1, std::vector<int64_t>(4, c->shape[1]));
  const auto gate = [&](int i) { return Apply(graph, fn::Sigmoid{}, {gates[i]}); };
  Value kept = Times(graph, Times(graph, gate(1), cont), c);
  c = Plus(graph, kept, Times(graph, gate(0), Apply(graph, fn::TanH{}, {gates[3]})));
  return {Times(graph, gate(2), Apply(graph, fn::TanH{}, {c})), c};
}

void LowerLstmUnit(LayerBuilder& layer) {
  Graph& graph = layer.graph;
  layer.RequireRank(3, 3);
  const Shape& shape = layer.bottoms[0]->shape;
  Require(shape[0] == 1 && layer.bottoms[1]->shape == shape.With(2, 4 * shape[2]) &&
              layer.bottoms[2]->shape == shape.Sub(0, 2),
          "its bottoms must be [1, N, H], [1, N, 4H] and [1, N], but are ", layer.Describe(0), ", ",
          layer.Describe(1), " and ", layer.Describe(2));
  const std::vector<Value> state =
      LstmStep(graph, Reshaped(graph, layer.bottoms[1], {shape[1], 4 * shape[2]}),
               Reshaped(graph, layer.bottoms[0], shape.Sub(1)),
               Reshaped(graph, layer.bottoms[2], {shape[1], 1}));
  layer.tops = {Reshaped(graph, state[1], shape), Reshaped(graph, state[0], shape)};
}

// What RNN and LSTM share: z = Wx x + b + Ws static + Wh (cont * h) at each step.
class Recurrence {
 public:
  Recurrence(LayerBuilder& layer, int gates, int states)
      : layer_(layer), graph_(layer.graph), param_(layer.param.recurrent_param()) {
    layer.RequireRank(2, kMaxAxes);
    const Shape& x = layer.bottoms[0]->shape;
    steps_ = x[0];
    state_shape_ = {x[1], param_.num_output()};
    Require(param_.num_output() > 0, "num_output is missing or 0; set it in recurrent_param");
    Require(steps_ > 0 && layer.bottoms[1]->shape == x.Sub(0, 2), "the sequence flags, ",
            layer.Describe(1), ", must have the [T, N] of ", layer.Describe(0));
    const int exposed = param_.expose_hidden() ? states : 0;
    const int statics = layer.param.bottom_size() - 2 - exposed;
    Require((statics == 0 || statics == 1) && layer.param.top_size() == 1 + exposed, "with ",
            "expose_hidden: ", exposed > 0 ? "true" : "false", " it takes ", 2 + exposed, " or ",
            3 + exposed, " bottoms, and ", 1 + exposed, " tops");

    const int64_t width = gates * state_shape_[1];
    inputs_ = Dense(Reshaped(graph_, layer.bottoms[0], {x.Count(0, 2), x.Count(2)}), width, true);
    if (statics == 1) AddStaticInput(width);
    hidden_weights_ = layer.Param("weights", {width, state_shape_[1]}, param_.weight_filler());
    for (int i = 0; i < states; ++i) {
      state_.push_back(exposed > 0 ? GivenState(2 + statics + i) : layer.Carried(state_shape_));
    }
  }

  // x * W^T (+ b), with new blobs.
  Value Dense(Value x, int64_t outputs, bool has_bias) {
    Value weights = layer_.Param("weights", {outputs, x->shape[1]}, param_.weight_filler());
    Value bias = has_bias ? layer_.Param("bias", {outputs}, param_.bias_filler()) : nullptr;
    return Product(graph_, x, false, weights, true, bias);
  }

  // step(z, state, cont) gives the next state, h first. Returns every h, as [T * N, H].
  template <class Step>
  Value Unroll(const Step& step) {
    const std::vector<int64_t> streams(steps_, state_shape_[0]);
    const std::vector<Value> inputs = Cut(graph_, inputs_, 0, streams);
    const std::vector<Value> conts =
        Cut(graph_, Reshaped(graph_, layer_.bottoms[1], {inputs_->shape[0], 1}), 0, streams);
    std::vector<Value> hidden;
    for (int64_t t = 0; t < steps_; ++t) {
      Value recalled =
          Product(graph_, Times(graph_, state_[0], conts[t]), false, hidden_weights_, true);
      state_ = step(Plus(graph_, inputs[t], recalled), state_, conts[t]);
      hidden.push_back(state_[0]);
    }
    for (int i = 0; i < std::ssize(state_); ++i) {
      if (param_.expose_hidden()) {
        layer_.tops[1 + i] = Aligned(graph_, WithBarrier(graph_, state_[i], false), 1, 3);
      } else {
        layer_.Carry(i, state_[i]);
      }
    }
    return Join(graph_, hidden, 0);
  }

  void SetOutput(Value rows) {
    layer_.tops[0] = Reshaped(graph_, rows, Shape{steps_} + state_shape_);
  }

 private:
  void AddStaticInput(int64_t width) {
    Value x = layer_.bottoms[2];
    const int64_t streams = state_shape_[0];
    Require(x->rank() > 0 && x->shape[0] == streams, "the static input, ", layer_.Describe(2),
            ", must have a row for each of the ", streams, " streams");
    Value fixed = Dense(Reshaped(graph_, x, {streams, x->shape.Count(1)}), width, false);
    Value sums = Plus(graph_, Reshaped(graph_, inputs_, {steps_, streams, width}),
                      Aligned(graph_, fixed, 1, 3));
    inputs_ = Reshaped(graph_, sums, inputs_->shape);
  }

  // No gradient flows to the first state.
  Value GivenState(int bottom) {
    Require(layer_.bottoms[bottom]->shape == Shape{1} + state_shape_, "the first state, ",
            layer_.Describe(bottom), ", must have shape ", Shape{1} + state_shape_);
    return Reshaped(graph_, WithBarrier(graph_, layer_.bottoms[bottom], false), state_shape_);
  }

  LayerBuilder& layer_;
  Graph& graph_;
  const caffe::RecurrentParameter& param_;
  int64_t steps_;
  Shape state_shape_;
  Value inputs_;  // The part of z that needs no state, for all steps.
  Value hidden_weights_;
  std::vector<Value> state_;
};

void LowerLstm(LayerBuilder& layer) {
  Recurrence lstm(layer, /*gates=*/4, /*states=*/2);
  lstm.SetOutput(lstm.Unroll([&](Value z, const std::vector<Value>& state, Value cont) {
    return LstmStep(layer.graph, z, state[1], cont);
  }));
}

// h = tanh(z), and the output is tanh(Wo h + bo).
void LowerRnn(LayerBuilder& layer) {
  Recurrence rnn(layer, /*gates=*/1, /*states=*/1);
  Value hidden = rnn.Unroll([&](Value z, const std::vector<Value>& /*state*/, Value /*cont*/) {
    return std::vector{Apply(layer.graph, fn::TanH{}, {z})};
  });
  rnn.SetOutput(Apply(layer.graph, fn::TanH{}, {rnn.Dense(hidden, hidden->shape[1], true)}));
}

}  // namespace

std::vector<LayerType> RecurrentLayers() {
  return {
      {"LSTM", {2, 5}, {1, 3}, LowerLstm, {1}},
      {"RNN", {2, 4}, {1, 2}, LowerRnn, {1}},
      {"LSTMUnit", {3, 3}, {2, 2}, LowerLstmUnit, {2}},
  };
}

}  // namespace doppio
