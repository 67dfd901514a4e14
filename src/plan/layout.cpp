#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <unordered_set>

#include "ops/elementwise.h"
#include "ops/shapes.h"
#include "plan/passes.h"

namespace doppio {
namespace {

struct Format {
  Layout layout;
  DType type;
};

bool IsNarrow(DType type) { return type == DType::kBfloat16 || type == DType::kHalf; }

// A tensor that is dense in both layouts counts as plain.
Layout LayoutOf(Value value) {
  return value->IsDense(Layout::kPlain) ? Layout::kPlain : Layout::kChannelsLast;
}

class LayoutPass {
 public:
  LayoutPass(Graph& graph, const Engine::Traits& traits)
      : graph_(graph),
        narrow_(traits.narrow),
        filters_(traits.filters_channels_last ? Layout::kChannelsLast : Layout::kPlain) {}

  void Run() {
    for (auto op = graph_.ops().rbegin(); op != graph_.ops().rend(); ++op) NoteDemands(**op);
    graph_.ForEach([&](Op& op) {
      for (const Access access : {Access::kRead, Access::kWrite}) {
        for (const Operand& operand : op.operands()) {
          if (operand.access == access) Serve(op, operand);
        }
      }
    });
  }

 private:
  static bool WritesOneOf(const Op& op, const std::unordered_set<Value>& values) {
    return std::ranges::any_of(op.operands(), [&](const Operand& operand) {
      return operand.access == Access::kWrite && values.contains(operand.value());
    });
  }

  void NoteDemands(const Op& op) {
    const bool makes_index = WritesOneOf(op, indices_);
    const bool makes_narrow = WritesOneOf(op, taken_narrow_);
    if (makes_index) exact_ops_.insert(&op);
    for (const auto& [slot, access, role] : op.operands()) {
      if (access != Access::kRead) continue;
      if (role == Role::kIndex || (makes_index && role != Role::kPlain)) indices_.insert(*slot);
      if (role == Role::kImage || role == Role::kFilter || role == Role::kMatrix ||
          (role == Role::kAny && makes_narrow)) {
        taken_narrow_.insert(*slot);
      }
    }
  }

  // The output of an op that takes anything is like its inputs, the broadcast ones aside.
  static Format Inherited(const Op& op, Value output) {
    Format format{Layout::kPlain, DType::kFloat};
    for (const Operand& operand : op.operands()) {
      Value input = operand.value();
      if (operand.access != Access::kRead) continue;
      if (op.As<Map>() != nullptr && input->shape != output->shape) continue;
      if (LayoutOf(input) != Layout::kPlain) format.layout = Layout::kChannelsLast;
      if (IsNarrow(input->type)) format.type = input->type;
    }
    return format;
  }

  // Nothing if the tensor is to stay as it is.
  std::optional<Format> Demand(const Op& op, const Operand& operand) const {
    Value value = operand.value();
    const DType narrow = exact_ops_.contains(&op) ? DType::kFloat : narrow_;
    if (const auto* turn = op.As<Transpose>(); turn != nullptr && value == turn->y) {
      // Where channels-last makes it a view of its input.
      Tensor view{value->shape, {}};
      for (const int axis : turn->order) view.strides.push_back(turn->x->strides[axis]);
      if (view.IsDense(Layout::kChannelsLast)) return Format{Layout::kChannelsLast, DType::kFloat};
    }
    switch (operand.role) {
      case Role::kImage:
        return Format{Layout::kChannelsLast, narrow};
      case Role::kFilter:
        return Format{filters_, narrow};
      case Role::kFilterGrad:
        return Format{filters_, DType::kFloat};
      case Role::kMatrix:
        return Format{Layout::kPlain, narrow};
      case Role::kProduct:
        return Format{Layout::kPlain, taken_narrow_.contains(value) ? narrow : DType::kFloat};
      case Role::kFloat:
        return Format{LayoutOf(value), DType::kFloat};
      case Role::kPlain:
      case Role::kIndex:
        return Format{Layout::kPlain, DType::kFloat};
      case Role::kOwn:
        return std::nullopt;
      case Role::kAny:
        break;
    }
    if (operand.access == Access::kWrite) return Inherited(op, value);
    // Regrouping the pixels alone means the same in both layouts.
    const auto* reshape = op.As<Reshape>();
    if (reshape == nullptr ||
        (reshape->y->items() == value->items() && reshape->y->channels() == value->channels())) {
      return std::nullopt;
    }
    return Format{Layout::kPlain, value->type};
  }

  static void Assign(Value value, Format format) {
    value->strides = DenseStrides(value->shape, format.layout);
    value->type = format.type;
  }

  void Serve(Op& op, const Operand& operand) {
    Value value = operand.value();
    std::optional<Format> format = Demand(op, operand);
    if (!format) return;
    if (value->levels) format->type = value->type;
    if (operand.access == Access::kWrite) {
      if (!value->storage) Assign(value, *format);
      return;
    }
    if (value->type == format->type && value->IsDense(format->layout)) return;
    Value& copy = copies_[{value, format->layout, format->type}];
    if (copy == nullptr) {
      copy = graph_.NewTensor(value->shape);
      Assign(copy, *format);
      graph_.InsertBefore(op);
      graph_.Add(Copy{value, copy});
    }
    Graph::SetOperand(op, operand.slot, copy);
  }

  Graph& graph_;
  DType narrow_;
  Layout filters_;
  std::unordered_set<Value> indices_;        // Labels, and whatever feeds them.
  std::unordered_set<const Op*> exact_ops_;  // Those that write indices_.
  std::unordered_set<Value> taken_narrow_;
  std::map<std::tuple<Value, Layout, DType>, Value> copies_;
};

}  // namespace

void ChooseLayouts(Graph& graph, const Engine::Traits& traits) { LayoutPass(graph, traits).Run(); }

}  // namespace doppio
