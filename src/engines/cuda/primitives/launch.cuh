// Launching kernels, and small things that all of them use.
#pragma once

#include <algorithm>
#include <bit>

#include "engines/cuda/kernels.h"

namespace doppio::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;

// From Hopper on, a kernel starts while the one before it still runs (programmatic dependent
// launch), which hides its set-up. So every kernel must call this before it touches a tensor.
__device__ __forceinline__ void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Whether a kernel that reads x may load these weights before AwaitEarlierKernels(), which overlaps
// the loads with the kernel before. That is safe for constants, which are complete before a program
// starts, unless this is the program that makes them.
inline bool ReadsEarly(Value x, std::initializer_list<Value> weights) {
  return !x->constant &&
         std::ranges::all_of(weights, [](Value each) { return each == nullptr || each->constant; });
}

// Calls visit(i, j) for every i < kOuter and j < kInner. The loop is unrolled, because an array
// stays in registers only if all of its indices are constants.
template <int kOuter, int kInner, class Visit>
__device__ __forceinline__ void Each(const Visit& visit) {
#pragma unroll
  for (int n = 0; n < kOuter * kInner; ++n) visit(n / kInner, n % kInner);
}

// base + count * step, for an address in global memory. Written in C++ it takes three instructions;
// written this way, ptxas makes it one.
template <class Byte>
__device__ __forceinline__ Byte* OffsetBy(Byte* base, int count, int step) {
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %0;\n"
      "mad.lo.cc.s32 low, %1, %2, low; madc.hi.s32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
      : "+l"(base)
      : "r"(count), "r"(step));
  __builtin_assume(__isGlobal(base));
  return base;
}

struct Grid {
  dim3 blocks, threads;
  int shared_bytes = 0;
};

void LaunchKernel(const void* kernel, const Grid& grid, const KernelContext& context,
                  void** arguments);

// Whether a kernel crosses the batch forwards or backwards: see Directions() in program.cpp.
// Launch() sets it in every argument that derives from this.
struct Direction {
  bool reverses = false;

  __device__ int Nth(int n, int count) const { return reverses ? count - 1 - n : n; }
};

// Launches a kernel on the context's stream, or adds it to the graph that is being built.
template <class... Parameters>
void Launch(void (*kernel)(Parameters...), const Grid& grid, const KernelContext& context,
            std::type_identity_t<Parameters>... arguments) {
  const auto direct = [&]<class T>(T& argument) {
    if constexpr (std::is_base_of_v<Direction, T>) argument.reverses = context.reverses;
  };
  (direct(arguments), ...);
  void* addresses[] = {&arguments...};
  LaunchKernel(reinterpret_cast<const void*>(kernel), grid, context, addresses);
}

// How many blocks the whole GPU holds at once: 0 if one needs too much shared memory.
int ResidentBlocks(const void* kernel, int threads, int shared_bytes);

template <class... Parameters>
int ResidentBlocks(void (*kernel)(Parameters...), int threads, int shared_bytes) {
  return ResidentBlocks(reinterpret_cast<const void*>(kernel), threads, shared_bytes);
}

template <class F>
__global__ void ForEachKernel(int64_t count, F f) {
  AwaitEarlierKernels();
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) f(static_cast<int>(i));
}

template <class F>
void ForEach(const KernelContext& context, int64_t count, F f) {
  constexpr int kThreads = 256;
  const auto blocks = static_cast<unsigned>(CeilDiv(count, kThreads));
  Launch(ForEachKernel<F>, {blocks, kThreads}, context, count, f);
}

// Returns visit(T{}) for the type T of a float or 16-bit tensor.
template <class Visit>
auto WithType(DType type, const Visit& visit) {
  if (type == DType::kBfloat16) return visit(__nv_bfloat16{});
  return type == DType::kHalf ? visit(__half{}) : visit(float{});
}

// Divides numbers in [0, 2^31) by a multiplication and a shift (Granlund and Montgomery, 1994). A
// GPU has no instruction for integer division.
struct Divisor {
  int value = 1;
  unsigned multiplier = 1U << 31, shift = 0;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(static_cast<int>(Max<int64_t>(divisor, 1))) {
    shift = std::bit_width(static_cast<unsigned>(value - 1));
    multiplier = static_cast<unsigned>(CeilDiv(uint64_t{1} << (31 + shift), value));
  }

  __device__ int Quotient(int n) const { return __umulhi(2U * n, multiplier) >> shift; }
  // Returns the remainder, and leaves the quotient in n.
  __device__ int Split(int& n) const {
    const int whole = n;
    n = Quotient(n);
    return whole - n * value;
  }
};

struct Pixel {
  int item, down, across;
};

// Numbers the pixels of a batch of 2-D images. A pixel's number is its row, when the channels-last
// batch is seen as a matrix.
struct Plane {
  Divisor height, width;

  Plane() = default;
  Plane(int64_t rows, int64_t columns) : height(rows), width(columns) {}
  explicit Plane(Value image) : Plane(image->shape[2], image->shape[3]) {}

  __device__ Pixel At(int row) const {
    const int across = width.Split(row);
    const int down = height.Split(row);
    return {row, down, across};
  }
  __device__ int Row(int item, int down, int across) const {
    return (item * height.value + down) * width.value + across;
  }
  __device__ bool Has(int down, int across) const {
    return static_cast<unsigned>(down) < height.value &&
           static_cast<unsigned>(across) < width.value;
  }
};

// For one launch that serves many tensors: the entry that this block works on, found by binary
// search in a table of up to 64 whose `first_block`s rise.
template <class Table>
__device__ const auto& EntryOfBlock(const Table& table) {
  int index = 0;
  for (int half = 32; half > 0; half /= 2) {
    if (index + half < table.size && table.entries[index + half].first_block <= blockIdx.x)
      index += half;
  }
  return table.entries[index];
}

// The sum over each aligned group of `lanes` lanes, in all of them.
template <class T>
__device__ T SumAcross(T value, int lanes = kWarp) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

}  // namespace doppio::cuda
