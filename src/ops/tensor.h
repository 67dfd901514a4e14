// The arrays that ops read and write.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "core/shape.h"

namespace doppio {

class Op;
class Storage;

// A shape is always Caffe's (N, C, H, W); the layout only changes the strides.
enum class Layout : uint8_t {
  kPlain,         // Row-major.
  kChannelsLast,  // Row-major with axis 1 moved to the end.
};

Shape DenseStrides(const Shape& shape, Layout layout);

// What the integers of a quantised tensor stand for: step * (byte - zero), or step * short.
struct Levels {
  float step = 0;
  int zero = 0;

  explicit operator bool() const { return step != 0; }
  bool operator==(const Levels&) const = default;
};

struct Tensor {
  Shape shape;
  Shape strides;  // In elements. Those of an axis of size 1 mean nothing.
  DType type = DType::kFloat;
  Levels levels;  // With these, it keeps its type whatever the Roles of its ops.

  // Where it lives: in `storage` (a Blob, a batch), else within `base`, else in the plan's arena.
  std::shared_ptr<Storage> storage;
  Tensor* base = nullptr;
  int64_t offset = 0;  // In elements of `base`.
  // Set before kernels run, and not before they are made. Only a view can be unaligned.
  void* data = nullptr;

  // It seldom changes between runs: a parameter that the plan does not update, or what is
  // computed from such alone. The ops that make it run only after a change.
  bool constant = false;

  // Kept up to date by Graph. An op that updates the tensor in place counts as a reader.
  Op* producer = nullptr;
  std::vector<Op*> readers;

  int rank() const { return shape.rank(); }
  int64_t count() const { return shape.Count(); }
  template <class T = float>
  T* As() const {
    return static_cast<T*>(data);
  }

  // The tensor seen as [items, channels, pixels]. Missing axes count as 1.
  int64_t items() const { return rank() > 0 ? shape[0] : 1; }
  int64_t channels() const { return rank() > 1 ? shape[1] : 1; }
  int64_t pixels() const { return shape.Count(2); }

  bool HasStrides(const Shape& others) const;
  bool IsDense(Layout layout) const { return HasStrides(DenseStrides(shape, layout)); }

  // Whether it is a matrix of items * pixels rows with the channels of each side by side, the rows
  // being pitch() apart. The pitch exceeds the channels in a branch of a Concat.
  bool IsChannelsLast() const;
  int64_t pitch() const;

  // From `data` to the end of the last element.
  size_t ExtentBytes() const;

  // The tensor that owns the memory, and the distance from its start in elements.
  Tensor* Root();
  int64_t RootOffset() const;
};

// Each is written by one op. An optional operand that is absent is null.
using Value = Tensor*;

// The rows of a channels-last image are its pixels.
inline int RowsOf(Value image) { return static_cast<int>(image->items() * image->pixels()); }

}  // namespace doppio
