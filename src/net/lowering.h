// From a range of a Model's layers to a graph of ops.
#pragma once

#include <set>

#include "net/pass.h"
#include "plan/passes.h"
#include "runtime/context.h"

namespace doppio {

// The mean magnitude of a blob or gradient, for debug_info and for tracing a NaN.
struct Probe {
  int node;
  bool backward;
  std::string what;  // "top blob conv1 data"
  std::shared_ptr<Storage> value = std::make_shared<Storage>();

  float Read() const { return *static_cast<const float*>(value->Read(nullptr)); }
};

// A slot that a graph is bound to, by way of an empty storage that stands for it.
struct Port {
  Slot slot;
  bool is_replayed;  // It is to hold what it did in the original pass.
  std::shared_ptr<Storage> placeholder = std::make_shared<Storage>();
};

class Lowering {
 public:
  // Runs the layers' lowering functions. Only the precision of the engine matters, if there is one.
  Lowering(Model& model, const Pass& pass, const Engine* engine = nullptr);

  std::unique_ptr<Graph> TakeGraph() { return std::move(owned_graph_); }
  // Null for a forward pass. It refers to this object, and adds to the ports and the probes.
  const BackwardGoal* goal() const { return pass_.goes_backward() ? &goal_ : nullptr; }
  const Footprint& footprint() const { return footprint_; }
  const std::vector<Port>& ports() const { return ports_; }
  const std::vector<Probe>& probes() const { return probes_; }

 private:
  // In builder.cpp.
  class Builder;
  Value BottomValue(int index, int bottom);
  std::vector<Value> LowerBuiltin(int index);

  void LowerNode(int index);
  Value SetTop(int blob, Value value, int next_reader);
  void AddLoss(int blob, Value top, float weight, bool is_seeded);
  void AddSeed(Value value, std::function<Value()> make);
  void EndForward();
  void EndBackward(const Gradients& gradients);

  // In open_backward.cpp.
  void FindCurrentValues(int index, const LayerBuilder& layer);
  void ReadCurrentValues();

  // In optimizer.cpp.
  bool IsUpdated(int index) const;
  std::map<int, Value> GradientsToApply(const Gradients& gradients);
  void AddUpdates(const Gradients& gradients);
  void ProbeSteps();

  std::shared_ptr<Storage> Placeholder(const std::shared_ptr<Storage>& slot, bool is_replayed);
  // For what the pass writes, and what it reads as that is now.
  std::shared_ptr<Storage> Now(const std::shared_ptr<Storage>& slot) {
    return Placeholder(slot, false);
  }
  // For what a replay must read as it was then, and in the shape that it had.
  Value Read(const std::shared_ptr<Storage>& slot, const Shape& shape, DType type = DType::kFloat);
  Value ReadInput(const std::shared_ptr<Storage>& slot, const Shape& shape,
                  DType type = DType::kFloat);
  Value ReadBlob(int blob);
  Value ParamValue(int index);
  // Stores a value in one of a layer's own arrays.
  void Store(Value value, const std::shared_ptr<Storage>& slot);

  bool Exports(Blob::Part part, int blob) const;
  Value Unshared(Value value);
  Value Watched(Value value, std::function<void(Value)> on_gradient);
  void AddProbe(Probe probe, Value value);

  Model& model_;
  const Pass pass_;
  std::unique_ptr<Graph> owned_graph_ = std::make_unique<Graph>();
  Graph& graph_ = *owned_graph_;
  Footprint footprint_;
  std::vector<Port> ports_;
  std::map<std::pair<Slot, bool>, size_t> port_index_;
  Value clock_ = nullptr, loss_ = nullptr;
  std::shared_ptr<Storage> loss_scale_;  // Null unless the gradients are scaled.
  std::map<int, Value> blobs_, params_;  // The latest value of each.
  std::set<int> watched_blobs_;
  std::vector<std::pair<Value, std::function<void(Value)>>> watches_;
  std::map<Value, Slot> current_values_;
  BackwardGoal goal_;
  std::vector<Probe> probes_;
};

}  // namespace doppio
