#include <algorithm>
#include <numeric>

#include "ops/build.h"
#include "ops/elementwise.h"
#include "ops/shapes.h"
#include "plan/conv_rewrites.h"
#include "plan/passes.h"

namespace doppio {
namespace {

// Vector loads and cuDNN need a tensor's rows to start at multiples of this.
constexpr int64_t kViewAlignment = 16;

// Whether `op` could use `value` if it had the strides of `view`.
bool Accepts(const Op& op, Value value, const Tensor& view) {
  if (op.As<Copy>() != nullptr) return true;
  return std::ranges::all_of(op.operands(), [&](const Operand& operand) {
    if (operand.value() != value) return true;
    if (operand.role == Role::kAny) return op.As<Reshape>() == nullptr;
    return operand.role == Role::kImage && view.IsChannelsLast();
  });
}

class ViewPass {
 public:
  ViewPass(Graph& graph, bool share) : graph_(graph), share_(share) {}

  // Backwards first, so that a Concat has its place in the next before its own parts get theirs.
  void Run() {
    for (Op* op : std::vector<Op*>(graph_.ops().rbegin(), graph_.ops().rend())) {
      graph_.InsertBefore(*op);
      if (PlaceInputs(*op)) graph_.Erase(*op);
    }
    graph_.ForEach([&](Op& op) {
      graph_.InsertBefore(op);
      if (PlaceOutputs(op)) graph_.Erase(op);
    });
  }

 private:
  Value View(Value whole, const Shape& shape, const Shape& strides, int64_t offset) {
    Value view = graph_.NewTensor(shape, whole->type);
    view->strides = strides;
    view->base = whole;
    view->offset = offset;
    view->constant = whole->constant;
    return view;
  }

  Value Box(Value whole, const Part& part) {
    return View(whole, part.value->shape, whole->strides,
                std::inner_product(part.start.begin(), part.start.end(), whole->strides.begin(),
                                   int64_t{0}));
  }

  // `whole` under the shape and strides of `other`. A matrix keeps its own pitch.
  Value Recast(Value whole, Value other) {
    Shape strides = other->strides;
    if (AreSameMatrix(whole, other)) strides[0] = whole->strides[0];
    return View(whole, other->shape, strides, 0);
  }

  // Makes `value` live in the memory of `view`, if nothing speaks against it.
  bool Place(Value value, Value view) const {
    if (!share_ || value->storage || value->base != nullptr) return false;
    if (value->type != view->type || value->constant != view->constant) return false;
    const auto aligned = [&](int64_t elements) {
      return elements * SizeOf(view->type) % kViewAlignment == 0;
    };
    if (!aligned(view->offset)) return false;
    if (!value->HasStrides(view->strides)) {
      const auto accepts = [&](const Op* op) {
        return op == nullptr || Accepts(*op, value, *view);
      };
      if (!view->IsChannelsLast() || !aligned(view->pitch())) return false;
      if (!accepts(value->producer) || !std::ranges::all_of(value->readers, accepts)) return false;
      value->strides = view->strides;
    }
    value->base = view;
    return true;
  }

  // These two return whether the op is done with.
  bool PlaceInputs(const Op& op) {
    if (const auto* copy = op.As<Copy>()) {
      return copy->y->storage && copy->x->shape == copy->y->shape &&
             copy->x->HasStrides(copy->y->strides) && Place(copy->x, copy->y);
    }
    if (const auto* reshape = op.As<Reshape>()) {
      return reshape->y->base != nullptr && Place(reshape->x, Recast(reshape->y, reshape->x));
    }
    const auto* assemble = op.As<Assemble>();
    if (assemble == nullptr) return false;
    int64_t covered = 0;
    for (const Part& part : assemble->parts) covered += part.value->count();
    const bool has_gaps = covered < assemble->y->count();
    if (has_gaps) graph_.Add(Copy{Scalar(graph_, 0, assemble->y->rank()), assemble->y});
    for (const Part& part : assemble->parts) {
      Value box = Box(assemble->y, part);
      if (has_gaps || !Place(part.value, box)) graph_.Add(Copy{part.value, box});
    }
    return true;
  }

  bool PlaceOutputs(const Op& op) {
    const auto take = [&](Value value, Value view) {
      if (!Place(value, view)) graph_.Add(Copy{view, value});
    };
    if (const auto* reshape = op.As<Reshape>()) {
      take(reshape->y, Recast(reshape->x, reshape->y));
      return true;
    }
    if (const auto* transpose = op.As<Transpose>()) {
      Shape strides;
      for (const int axis : transpose->order) strides.push_back(transpose->x->strides[axis]);
      take(transpose->y, View(transpose->x, transpose->y->shape, strides, 0));
      return true;
    }
    const auto* extract = op.As<Extract>();
    if (extract == nullptr) return false;
    for (const Part& part : extract->parts) {
      const bool is_used = !part.value->readers.empty() || part.value->base != nullptr;
      if (is_used) take(part.value, Box(extract->x, part));
    }
    return true;
  }

  Graph& graph_;
  bool share_;
};

}  // namespace

void PlaceViews(Graph& graph, bool share) { ViewPass(graph, share).Run(); }

}  // namespace doppio
