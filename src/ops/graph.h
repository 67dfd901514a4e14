// A list of ops in the order that they run, and the tensors between them.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "ops/tensor.h"

namespace doppio {

// What an op demands of an operand; the layout pass inserts the copies that meet it. "Narrow" is
// 16 bits in a 16-bit plan and float otherwise. With that pass off, all is plain and float.
enum class Role : uint8_t {
  kAny,         // Any strides and type. An output follows the inputs.
  kImage,       // Narrow and channels-last, perhaps with a pitch.
  kFilter,      // Narrow and dense; channels-last if the engine's traits say so, else plain.
  kFilterGrad,  // Float, and laid out as kFilter.
  kMatrix,      // Narrow, dense and plain.
  kProduct,     // An output like kMatrix, but float if no reader takes it narrow.
  kFloat,       // An input that is float, and dense in either layout.
  kPlain,       // Dense and plain. Never narrow.
  kIndex,       // An input like kPlain; nor is anything narrow that it is computed from.
  kOwn,         // Left as its maker set it: an argmax, a packed filter.
};

enum class Access : uint8_t { kRead, kWrite, kUpdate };

struct Operand {
  Value* slot;
  Access access;
  Role role;

  Value value() const { return *slot; }
};

// What an op's Declare() fills. Absent operands are left out.
class Operands : public std::vector<Operand> {
 public:
  void Read(Value& value, Role role) { Declare(value, Access::kRead, role); }
  void Write(Value& value, Role role) { Declare(value, Access::kWrite, role); }
  // For a tensor with a storage, changed in place. Such an op is never dropped.
  void Update(Value& value) { Declare(value, Access::kUpdate, Role::kOwn); }

 private:
  void Declare(Value& value, Access access, Role role) {
    if (value != nullptr) push_back({&value, access, role});
  }
};

enum class Stage : uint8_t { kConstants, kForward, kBackward };

// Holds any struct with a `kKind` and a `Declare(Operands&)`: those of this folder, or an engine's
// own.
class Op {
 public:
  virtual ~Op() = default;
  virtual const char* kind() const = 0;
  const Operands& operands() const { return operands_; }

  // Of an op that packs weights: the numbers which, with its operands, decide its result, so that
  // plans can share that. Empty unless its struct has a Form().
  virtual std::vector<int64_t> Form() const = 0;

  // Null if the op is of another kind.
  template <class T>
  const T* As() const;

  Stage stage = Stage::kForward;
  std::vector<int> layers;  // Those that it stands for, in rising order.

 private:
  friend class Graph;
  virtual void Declare(Operands& operands) = 0;

  Operands operands_;
  std::list<Op*>::iterator position_;
  bool erased_ = false;
};

template <class T>
concept HasForm = std::is_member_function_pointer_v<decltype(&T::Form)>;

template <class T>
class OpOf final : public Op {
 public:
  explicit OpOf(T fields) : fields(std::move(fields)) {}
  const char* kind() const override { return T::kKind; }
  std::vector<int64_t> Form() const override {
    if constexpr (HasForm<T>) {
      return fields.Form();
    } else {
      return {};
    }
  }

  T fields;

 private:
  void Declare(Operands& operands) override { fields.Declare(operands); }
};

template <class T>
const T* Op::As() const {
  return typeid(*this) == typeid(OpOf<T>) ? &static_cast<const OpOf<T>*>(this)->fields : nullptr;
}

// The op that writes `value`, if it is a T.
template <class T>
const T* ProducerAs(Value value) {
  return value != nullptr && value->producer != nullptr ? value->producer->As<T>() : nullptr;
}

// Whether one operand of one op is all that ever sees `value`, so that it can be fused away.
inline bool IsPrivate(Value value) { return value->readers.size() == 1 && !value->storage; }

class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  const std::list<Op*>& ops() const { return order_; }
  std::deque<Tensor>& tensors() { return tensors_; }

  // Plain and dense until the layout pass says otherwise.
  Value NewTensor(const Shape& shape, DType type = DType::kFloat);
  Value Bind(std::shared_ptr<Storage> storage, const Shape& shape, DType type = DType::kFloat);
  Value Constant(const Shape& shape, const std::vector<float>& values);

  // New ops go to the end, or beside `op` with its stage and layers.
  void AppendAs(Stage stage, std::vector<int> layers);
  void InsertBefore(const Op& op);
  void InsertAfter(const Op& op);

  template <class T>
  Op& Add(T fields) {
    return Insert(std::make_unique<OpOf<T>>(std::move(fields)));
  }

  // An erased op stays readable for as long as the graph lives.
  void Erase(Op& op);

  // Puts one op in the place of `op`, standing also for the layers of `absorbed`, which are erased.
  template <class T>
  Op& Replace(Op& op, T fields, const std::vector<Op*>& absorbed = {}) {
    InsertBefore(op);
    for (Op* other : absorbed) Absorb(*other);
    Erase(op);
    return Add(std::move(fields));
  }

  // Points one operand of `op`, or every reader of `from`, at another tensor.
  static void SetOperand(Op& op, Value* slot, Value to);
  static void Redirect(Value from, Value to);
  void MoveAfter(Op& op, const Op& anchor);

  // Visits the ops that are there now, in order, less any that a visit erases.
  void ForEach(const std::function<void(Op&)>& visit);
  template <class T, class Visit>
  void ForEach(const Visit& visit) {
    ForEach([&](Op& op) {
      if (const T* fields = op.As<T>()) visit(op, *fields);
    });
  }
  // Likewise, for each op of the kind that `rewrite` takes.
  template <class Fields>
  void ForEach(void (*rewrite)(Graph&, Op&, Fields)) {
    ForEach<std::decay_t<Fields>>([&](Op& op, const auto& fields) { rewrite(*this, op, fields); });
  }

 private:
  Op& Insert(std::unique_ptr<Op> owned);
  void Absorb(Op& op);

  std::deque<Tensor> tensors_;
  std::vector<std::unique_ptr<Op>> pool_;
  std::list<Op*> order_;
  std::list<Op*>::iterator cursor_ = order_.end();
  Stage stage_ = Stage::kForward;
  std::vector<int> layers_;
};

}  // namespace doppio
