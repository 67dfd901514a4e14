// From a range of a Model's layers to a graph of ops.
#pragma once

#include "net/model.h"
#include "ops/shapes.h"
#include "ops/update_rule.h"
#include "plan/passes.h"

namespace doppio {

// What a solver adds to a backward pass.
struct Optimizer {
  UpdateRule rule;
  float weight_decay = 0;
  int64_t bucket_values = 0;                   // See AverageGradients.
  bool keeps_steps = false;                    // Each diff receives its update, as in Caffe.
  std::vector<std::shared_ptr<Blob>> history;  // One for each Learnable, then perhaps a second.
  std::shared_ptr<Storage> sum_of_squares = std::make_shared<Storage>(sizeof(float));

  bool steps_are_histories() const { return rule.kind == UpdateRule::kSgd; }
};

// What a plan is to do.
struct Pass {
  bool backward = false;
  bool adds_to_diffs = false;            // Of the parameters.
  const Optimizer* optimizer = nullptr;  // Updates them: from their diffs, if there are no layers.
  bool follows = false, precedes = false;  // Other segments, in this pass of the net.
  bool requires_finite = false;            // Of the loss.
  bool replays = false;  // The forward part repeats the last, and changes nothing.
  bool probes = false;
  std::array<std::vector<int>, 2> exports;  // By Blob::Part, the blobs to store.

  bool operator==(const Pass&) const = default;
};

// The mean magnitude of a blob or gradient, for debug_info and for tracing a NaN.
struct Probe {
  int node;
  bool backward;
  std::string what;  // "top blob conv1 data"
  std::shared_ptr<Storage> value = std::make_shared<Storage>();
};

struct LayerRange {
  int begin = 0, end = 0;
  bool empty() const { return begin == end; }
  bool contains(int node) const { return begin <= node && node < end; }
};

class Lowering {
 public:
  // Where a plan finds what it reads: in a replay, that is as it was then.
  struct Sources {
    std::function<std::shared_ptr<Storage>(const std::shared_ptr<Storage>&)> storage;
    std::function<Shape(int blob)> shape;
    std::shared_ptr<Storage> clock;
    bool undoes_steps = false;  // Each parameter has since lost its last_step.
    std::map<int, std::shared_ptr<Storage>> targets{};  // For exports of data that spare the Blob.

    // The model as it is now.
    static Sources Of(const Model& model);
  };

  // Runs the layers' lowering functions. With `setting_up`, they also make their parameters.
  Lowering(Model& model, LayerRange range, Pass pass, Sources sources, bool setting_up = false);

  std::unique_ptr<Graph> TakeGraph() { return std::move(owned_graph_); }
  // Null for a forward pass. It refers to this object.
  const BackwardGoal* goal() const { return pass_.backward ? &goal_ : nullptr; }
  // Of the blobs that the range reads or writes.
  const std::map<int, Shape>& shapes() const { return shapes_; }
  const std::vector<Probe>& probes() const { return probes_; }

 private:
  // In builder.cpp.
  class Builder;
  std::vector<Value> LowerBuiltin(int index, bool setting_up);

  void LowerNode(int index, bool setting_up);
  Value SetTop(int blob, Value value);
  bool TakesSeed(int blob, int writer) const;
  void AddLoss(Value top, float weight, bool takes_seed);
  void AddSeed(Value value, std::function<Value()> make);
  void EndForward();
  void EndBackward(const Gradients& gradients);

  // In optimizer.cpp.
  bool IsUpdated(const Learnable& learnable) const;
  std::map<int, Value> GradientsToApply(const Gradients& gradients);
  void AddUpdates(const Gradients& gradients);

  bool Exports(Blob::Part part, int blob) const;
  Value ReadBlob(int blob, Blob::Part part, const Shape& shape);
  Value Unshared(Value value);
  Value Watched(Value value, std::function<void(Value)> on_gradient);
  Value ParamValue(int index);
  void AddProbe(Probe probe, Value value);

  Model& model_;
  LayerRange range_;
  Pass pass_;
  Sources sources_;
  std::unique_ptr<Graph> owned_graph_ = std::make_unique<Graph>();
  Graph& graph_ = *owned_graph_;
  Value clock_;
  Value loss_ = nullptr;
  std::map<int, Value> blobs_, params_;  // The latest value of each.
  std::vector<std::pair<Value, std::function<void(Value)>>> watches_;
  std::map<int, Shape> shapes_;
  BackwardGoal goal_;
  std::vector<Probe> probes_;
};

}  // namespace doppio
