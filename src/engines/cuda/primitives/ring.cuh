// Ring buffers in shared memory, for Hopper's producer and consumer kernels. One producer thread
// has the Tensor Memory Accelerator (TMA) fill each slot, and the consumer warps multiply from it.
// An mbarrier tells when the slot is full, and another when it is free again.
#pragma once

#include "engines/cuda/primitives/tensor_map.h"
#include "engines/cuda/primitives/tiles.cuh"

namespace doppio::cuda {

constexpr int kSwizzleBytes = 1024;  // Buffers start at multiples of this.
constexpr int kSliceBytes = 32;      // The depth of one wgmma.

struct RingShape {
  static constexpr int kMostSlots = 32;
  static constexpr int kBarrierBytes = 2 * kMostSlots * sizeof(uint64_t);

  int slots, slot_bytes;

  DOPPIO_INLINE int bytes() const { return slots * slot_bytes; }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Lets wgmma and the copy engine see what this thread has written to shared memory.
__device__ __forceinline__ void FenceSharedForWgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// One thread's position in a ring. An mbarrier's phase flips each time that it completes, so the
// thread counts its laps to know which phase to wait for.
class Ring {
 public:
  __device__ Ring(RingShape shape, uint32_t buffers, uint32_t barriers)
      : shape_(shape), buffers_(buffers), barriers_(barriers) {}

  // The block's first warp calls it, before the block synchronises. A slot is free once this many
  // warps have freed it.
  __device__ void Initialize(int draining_warps) const {
    const uint32_t barriers = barriers_ + 16 * threadIdx.x;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barriers));
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barriers + 8),
                 "r"(draining_warps));
    FenceSharedForWgmma();
  }

  __device__ uint32_t buffer() const { return buffers_ + slot_ * shape_.slot_bytes; }
  __device__ uint32_t free_barrier() const { return full_barrier() + 8; }

  __device__ void Seek(unsigned uses) {
    slot_ = uses % shape_.slots;
    lap_ = uses / shape_.slots % 2;
  }
  __device__ void Advance() {
    if (++slot_ < shape_.slots) return;
    slot_ = 0;
    lap_ ^= 1;
  }

  __device__ void AwaitFull() const { Await(full_barrier(), lap_); }
  __device__ void AwaitFreed() const { Await(free_barrier(), lap_); }
  // For a whole warp. A barrier of 0 stands for none.
  __device__ static void Free(uint32_t barrier) {
    if (barrier == 0 || threadIdx.x % kWarp != 0) return;
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  }

  // The same in both blocks of a cluster.
  __device__ static void FreeInPair(uint32_t barrier) {
    if (barrier == 0 || threadIdx.x % kWarp >= 2) return;
    asm volatile(
        "{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(barrier),
        "r"(threadIdx.x % kWarp)
        : "memory");
  }

  // Waits until the slot is free. It is full again once copies have brought this many bytes.
  __device__ void Claim(int bytes) const {
    Await(free_barrier(), lap_ ^ 1);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full_barrier()),
                 "r"(bytes)
                 : "memory");
  }
  // From a PixelMap: the run that starts at this pixel, moved by (down, across).
  __device__ void CopyPixels(uint32_t to, const CUtensorMap& map, int channel, Pixel start,
                             uint16_t down = 0, uint16_t across = 0) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
        "l"(&map), "r"(full_barrier()), "r"(channel), "r"(start.across), "r"(start.down),
        "r"(start.item), "h"(across), "h"(down)
        : "memory");
  }
  // From a BoxMap of five axes.
  __device__ void CopyBox(const CUtensorMap& map, const int (&corner)[5]) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(buffer()),
        "l"(&map), "r"(full_barrier()), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]),
        "r"(corner[3]), "r"(corner[4])
        : "memory");
  }
  // From a BoxMap of two axes, to the same place in both blocks of a cluster.
  __device__ void CopyToPair(uint32_t to, const CUtensorMap& map, int column, int row) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
        "l"(&map), "r"(full_barrier()), "r"(column), "r"(row), "h"(uint16_t{0b11})
        : "memory");
  }

 private:
  __device__ uint32_t full_barrier() const { return barriers_ + 16 * slot_; }

  __device__ static void Await(uint32_t barrier, int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
  }

  RingShape shape_;
  uint32_t buffers_, barriers_;
  int slot_ = 0, lap_ = 0;
};

__device__ __forceinline__ void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Named barriers, for some of a block's threads: one that waits, and one that only signals. Number
// 0 is taken by __syncthreads().
__device__ __forceinline__ void BarrierSync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
__device__ __forceinline__ void BarrierArrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

#endif

}  // namespace doppio::cuda
