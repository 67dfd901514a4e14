// A thread writes one vector. It reads its elements singly, unless the rows are aligned already.
#include "engines/cuda/kernels/pad_matrix.h"
#include "engines/cuda/primitives/packet.cuh"

namespace doppio::cuda {
namespace {

template <class T>
struct PadVector {
  struct alignas(kVectorBytes) Vector {
    T of[kLanes<T>];
  };
  const T* from;
  Vector* to;
  int rows, columns;
  Divisor row_vectors;
  bool is_aligned;

  __device__ void operator()(int index) const {
    int row = index;
    const int first = row_vectors.Split(row) * kLanes<T>;
    const T* source = from + int64_t{row} * columns + first;
    Vector vector = {};
    if (row < rows && is_aligned) {
      vector = *reinterpret_cast<const Vector*>(source);
    } else if (row < rows) {
      Each<kLanes<T>, 1>([&](int i, int) {
        if (first + i < columns) vector.of[i] = source[i];
      });
    }
    to[index] = vector;
  }
};

// T is any type of the elements' size.
template <class T>
void Pad(const KernelContext& context, Value matrix, const Shape& padded, void* to) {
  const auto rows = static_cast<int>(matrix->shape[0]);
  const auto columns = static_cast<int>(matrix->shape[1]);
  const bool is_aligned = columns == padded[1] && matrix->RootOffset() % kLanes<T> == 0;
  ForEach(context, padded.Count() / kLanes<T>,
          PadVector<T>{matrix->As<T>(), static_cast<typename PadVector<T>::Vector*>(to), rows,
                       columns, Divisor(padded[1] / kLanes<T>), is_aligned});
}

}  // namespace

void PadMatrix(const KernelContext& context, Value matrix, const Shape& padded, void* to) {
  (SizeOf(matrix->type) == 2 ? Pad<uint16_t> : Pad<uint32_t>)(context, matrix, padded, to);
}

}  // namespace doppio::cuda
