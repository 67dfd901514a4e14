#include "ops/graph.h"

#include <algorithm>
#include <iterator>

#include "core/storage.h"

namespace doppio {
namespace {

void Link(Op& op, const Operand& operand) {
  if (operand.access == Access::kWrite) {
    operand.value()->producer = &op;
  } else {
    operand.value()->readers.push_back(&op);
  }
}

void Unlink(Op& op, const Operand& operand) {
  Tensor& tensor = *operand.value();
  if (operand.access != Access::kWrite) {
    const auto last = std::find(tensor.readers.rbegin(), tensor.readers.rend(), &op);
    tensor.readers.erase(std::next(last).base());
  } else if (tensor.producer == &op) {
    tensor.producer = nullptr;
  }
}

}  // namespace

Value Graph::NewTensor(const Shape& shape, DType type) {
  Tensor& tensor = tensors_.emplace_back();
  tensor.shape = shape;
  tensor.strides = DenseStrides(shape, Layout::kPlain);
  tensor.type = type;
  return &tensor;
}

Value Graph::Bind(std::shared_ptr<Storage> storage, const Shape& shape, DType type) {
  Value value = NewTensor(shape, type);
  value->storage = std::move(storage);
  return value;
}

Value Graph::Constant(const Shape& shape, const std::vector<float>& values) {
  Value value = Bind(std::make_shared<Storage>(), shape);
  value->storage->Assign(values.data(), values.size() * sizeof(float), nullptr);
  value->constant = true;
  return value;
}

void Graph::AppendAs(Stage stage, std::vector<int> layers) {
  cursor_ = order_.end();
  stage_ = stage;
  layers_ = std::move(layers);
}

void Graph::InsertBefore(const Op& op) {
  AppendAs(op.stage, op.layers);
  cursor_ = op.position_;
}

void Graph::InsertAfter(const Op& op) {
  InsertBefore(op);
  ++cursor_;
}

Op& Graph::Insert(std::unique_ptr<Op> owned) {
  Op& op = *pool_.emplace_back(std::move(owned));
  op.stage = stage_;
  op.layers = layers_;
  op.position_ = order_.insert(cursor_, &op);
  op.Declare(op.operands_);
  for (const Operand& operand : op.operands_) Link(op, operand);
  return op;
}

void Graph::Erase(Op& op) {
  for (const Operand& operand : op.operands_) Unlink(op, operand);
  if (cursor_ == op.position_) ++cursor_;
  order_.erase(op.position_);
  op.erased_ = true;
}

void Graph::Absorb(Op& op) {
  std::vector<int> both;
  std::ranges::set_union(layers_, op.layers, std::back_inserter(both));
  layers_ = std::move(both);
  op.layers = std::vector<int>();  // Or a long chain of fusions would keep each link's list.
  Erase(op);
}

void Graph::SetOperand(Op& op, Value* slot, Value to) {
  const Operand& operand = *std::ranges::find(op.operands_, slot, &Operand::slot);
  Unlink(op, operand);
  *slot = to;
  Link(op, operand);
}

void Graph::Redirect(Value from, Value to) {
  for (Op* reader : std::exchange(from->readers, {})) {
    for (const Operand& operand : reader->operands_) {
      if (operand.value() != from || operand.access == Access::kWrite) continue;
      *operand.slot = to;
      Link(*reader, operand);
    }
  }
}

void Graph::MoveAfter(Op& op, const Op& anchor) {
  order_.splice(std::next(anchor.position_), order_, op.position_);
}

void Graph::ForEach(const std::function<void(Op&)>& visit) {
  for (Op* op : std::vector<Op*>(order_.begin(), order_.end())) {
    if (!op->erased_) visit(*op);
  }
}

}  // namespace doppio
