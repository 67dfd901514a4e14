#include "ops/chain.h"

#include <algorithm>
#include <unordered_map>

#include "ops/elementwise.h"
#include "ops/pool.h"

namespace doppio {
namespace {

using Step = MapChain::Step;

// The chain rule of f, which takes dy first.
Function Derivative(Function f) {
  f.derivative = 1;
  return f;
}

// Whether a pooling of x is the mean of each channel of each item.
bool IsGlobalAverage(PoolMethod method, const Window& window, Value x, Value y) {
  for (int i = 0; i < window.rank; ++i) {
    if (window.axis[i].kernel != x->shape[2 + i] || window.axis[i].pad != 0) return false;
  }
  return method == PoolMethod::kAverage && x->pixels() > 1 && y->pixels() == 1;
}

class ChainBuilder {
 public:
  explicit ChainBuilder(const std::function<bool(Value)>& is_stored) : is_stored_(is_stored) {}

  // False if the op cannot join the chain.
  bool Add(const Op& op) {
    const auto reads_a_sum = [&](const Operand& operand) {
      return std::ranges::count(sums_, operand.value()) > 0;
    };
    if (std::ranges::any_of(op.operands(), reads_a_sum)) return false;
    const auto lower = [&](const auto* fields) { return fields != nullptr && Lower(*fields); };
    return (lower(op.As<Map>()) || lower(op.As<Reduce>()) || lower(op.As<Normalize>()) ||
            lower(op.As<NormalizeSums>()) || lower(op.As<NormalizeGrad>()) ||
            lower(op.As<Pool>()) || lower(op.As<PoolGrad>())) &&
           is_valid_;
  }

  MapChain Take() { return std::move(chain_); }

 private:
  // Each of these returns whether the op is of a kind that chains can hold.

  bool Lower(const Map& op) {
    SetDomain(op.y->shape);
    Define(op.y, Apply(op.f, {Read(op.x[0]), Read(op.x[1]), Read(op.x[2])}));
    return true;
  }

  bool Lower(const Reduce& op) {
    SetDomain(op.domain);
    Function term = op.f;
    term.scale = 1;
    Sum(op.y, Apply(term, {Read(op.x[0]), Read(op.x[1]), Read(op.x[2])}), op.f.scale);
    return op.y->pixels() == 1;
  }

  bool Lower(const Normalize& op) {
    SetDomain(op.y->shape);
    Define(op.y, ApplyEpilogue(op.epilogue, Normalized(op.norm)));
    return true;
  }

  bool Lower(const NormalizeSums& op) {
    SetDomain(op.dy->shape);
    const int g = BeforeActivation(op);
    Sum(op.sum, g, 1);
    Sum(op.dot, Push(NormStep(Step::kNormalizeDot, op.norm, {g, Read(op.norm.x), -1})), 1);
    return true;
  }

  bool Lower(const NormalizeGrad& op) {
    SetDomain(op.dx->shape);
    Step step =
        NormStep(Step::kNormalizeGrad, op.norm, {BeforeActivation(op), Read(op.norm.x), -1});
    step.sum = op.sum;
    step.dot = op.dot;
    Define(op.dx, ApplyEpilogue(op.epilogue, Push(step)));
    return true;
  }

  bool Lower(const Pool& op) {
    if (!IsGlobalAverage(op.method, op.window, op.x, op.y) || !op.epilogue.empty()) return false;
    SetDomain(op.x->shape);
    Sum(op.y, Read(op.x), 1 / static_cast<float>(op.x->pixels()));
    return true;
  }

  bool Lower(const PoolGrad& op) {
    if (!IsGlobalAverage(op.method, op.window, op.dx, op.dy)) return false;
    SetDomain(op.dx->shape);
    const Function share{fn::Identity{}, 1 / static_cast<float>(op.dx->pixels())};
    Define(op.dx, ApplyEpilogue(op.epilogue, Apply(share, {Read(op.dy), -1, -1})));
    return true;
  }

  void SetDomain(const Shape& domain) {
    if (chain_.steps.empty()) chain_.domain = domain;
    is_valid_ &= domain == chain_.domain && domain.rank() >= 2 && domain.Count() > 0;
  }

  // The rest return the index of the step that has their result.

  int Push(const Step& step) {
    chain_.steps.push_back(step);
    return static_cast<int>(chain_.steps.size()) - 1;
  }

  int Read(Value value) {
    if (value == nullptr) return -1;
    if (const auto found = steps_.find(value); found != steps_.end()) return found->second;
    const bool is_whole = value->shape == chain_.domain;
    is_valid_ &= is_whole || value->pixels() == 1;
    return steps_[value] =
               Push({.kind = is_whole ? Step::kLoad : Step::kBroadcast, .tensor = value});
  }

  int Apply(const Function& f, const std::array<int, 3>& x) {
    return f.Is<fn::Identity>() ? x[0] : Push({.x = x, .f = f});
  }

  int ApplyEpilogue(const Epilogue& epilogue, int v) {
    is_valid_ &= epilogue.bias == nullptr;
    if (epilogue.residual != nullptr) v = Apply(fn::Add{}, {v, Read(epilogue.residual), -1});
    if (epilogue.activation.IsIdentity()) return v;
    if (epilogue.gate == nullptr) return Apply(epilogue.activation, {v, -1, -1});
    return Apply(Derivative(epilogue.activation), {v, Read(epilogue.gate), -1});
  }

  static Step NormStep(Step::Kind kind, Normalization norm, const std::array<int, 3>& x) {
    norm.x = nullptr;
    return {.kind = kind, .x = x, .norm = norm};
  }

  int Normalized(const Normalization& norm) {
    return Push(NormStep(Step::kNormalize, norm, {Read(norm.x), -1, -1}));
  }

  // The g of NormalizeSums and NormalizeGrad.
  template <class Gradient>
  int BeforeActivation(const Gradient& op) {
    const int dy = Read(op.dy);
    if (op.activation.IsIdentity()) return dy;
    return Apply(Derivative(op.activation), {dy, Normalized(op.norm), -1});
  }

  void Define(Value value, int step) {
    steps_[value] = step;
    if (is_stored_(value)) Push({.kind = Step::kStore, .x = {step, -1, -1}, .tensor = value});
  }

  void Sum(Value sums, int terms, float scale) {
    sums_.push_back(sums);
    Push({.kind = Step::kSum, .x = {terms, -1, -1}, .f = {fn::Identity{}, scale}, .tensor = sums});
  }

  const std::function<bool(Value)>& is_stored_;
  MapChain chain_;
  std::unordered_map<Value, int> steps_;
  std::vector<Value> sums_;
  bool is_valid_ = true;
};

}  // namespace

std::optional<MapChain> ChainOf(const std::vector<const Op*>& ops,
                                const std::function<bool(Value)>& is_stored) {
  ChainBuilder builder(is_stored);
  for (const Op* op : ops) {
    if (!builder.Add(*op)) return std::nullopt;
  }
  return builder.Take();
}

}  // namespace doppio
