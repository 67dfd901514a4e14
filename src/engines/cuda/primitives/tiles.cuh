// Copying tiles to shared memory (cp.async), and multiplying them on tensor cores (mma and wgmma).
//
// A tile has rows of 128 bytes, each of eight 16-byte chunks. Shared memory's banks also span 128
// bytes, so a column of chunks would all be in the same banks. To avoid that, chunk j of row r is
// kept at place j ^ (r % 8). This is the layout that wgmma calls the "128B swizzle".
#pragma once

#include "engines/cuda/primitives/bytes.cuh"

namespace doppio::cuda {

constexpr int kRowBytes = 128;
constexpr int kRowChunks = kRowBytes / kVectorBytes;
constexpr int kWarpgroup = 128;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

__device__ __forceinline__ int ChunkOffset(int row, int chunk) {
  return row * kRowBytes + (chunk ^ row % kRowChunks) * kVectorBytes;
}

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy the first `bytes` of a chunk, and zeroes the rest. kCached goes through L1.
// Turing has no cp.async, so there the copy goes through registers, and the thread waits for it.
template <bool kCached = false>
__device__ __forceinline__ void CopyChunk(uint32_t to, const void* from, int bytes) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kCached) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
  }
#else
  Packet<float> chunk = {};
  if (bytes > 0) chunk = Packet<float>::Load(from);
  Each<4, 1>([&](int i, int) {
    if (bytes % kVectorBytes > 0 && bytes < 4 * i + 4) chunk.word[i] &= bytes > 4 * i ? 0xFFFF : 0;
  });
  chunk.Store(__cvta_shared_to_generic(to));
#endif
}

// The same for 8 bytes, or none.
__device__ __forceinline__ void CopyHalfChunk(uint32_t to, const void* from, bool wanted) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from),
               "r"(wanted ? 8 : 0));
#else
  (wanted ? Packet<float, 2>::Load(from) : Packet<float, 2>{}).Store(__cvta_shared_to_generic(to));
#endif
}

__device__ __forceinline__ void CommitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Synchronises the block, after which wgmma sees what its threads have put in shared memory.
__device__ __forceinline__ void ShareWithWgmma() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  __syncthreads();
}

// Waits until this thread's copies have arrived, but for the last kPending commits.
template <int kPending>
__device__ __forceinline__ void AwaitOwnCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// The same for the whole block's.
template <int kPending>
__device__ __forceinline__ void AwaitCopies(bool for_wgmma) {
  AwaitOwnCopies<kPending>();
  for_wgmma ? ShareWithWgmma() : __syncthreads();
}

// Loads four matrices of 8 chunks each. Lane 8i + r names chunk r of matrix i, and lane 4g + t gets
// word t of chunk g of each. If kTransposed, it gets the g-th 16 bits of chunks 2t and 2t + 1.
template <bool kTransposed = false>
__device__ __forceinline__ void LoadMatrices(uint32_t (&to)[4], uint32_t chunk) {
#define DOPPIO_LDMATRIX(kind)                                                  \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" kind " {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])            \
               : "r"(chunk)                                                    \
               : "memory")
  if constexpr (kTransposed) {
    DOPPIO_LDMATRIX(".trans.shared.b16");
  } else {
    DOPPIO_LDMATRIX(".shared.b16");
  }
}

// This lane's part of a warp's A operand: 16 rows from `row`, and two chunks from `chunk`.
__device__ __forceinline__ void LoadFragment(uint32_t (&a)[4], uint32_t tile, int row, int chunk) {
  const int lane = threadIdx.x % kWarp;
  LoadMatrices(a, tile + ChunkOffset(row + lane % 16, chunk + lane / 16));
}

// d[16, 8] += a * b for a warp, 32 bytes deep. With g = lane / 4 and t = lane % 4, a lane has the
// words of a at (g, t), (g + 8, t), (g, t + 4) and (g + 8, t + 4); of b at (t, g) and (t + 4, g);
// and d at (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
template <class T>
__device__ __forceinline__ void Mma(Sum<T>* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define DOPPIO_MMA(kind, c)                                                                       \
  asm("mma.sync.aligned." kind " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : c(d[0]), c(d[1]), c(d[2]), c(d[3])                                                        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, float>) {
    DOPPIO_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    DOPPIO_MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
  } else if constexpr (std::is_same_v<T, __half>) {
    DOPPIO_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
    DOPPIO_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  }
#else
  // Turing's tensor cores are half as deep, and take only fp16.
  if constexpr (std::is_same_v<T, __half>) {
    Each<2, 1>([&](int k, int) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
          "{%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k == 0 ? b0 : b1));
    });
  }
#endif
}

// ---- wgmma: a warpgroup multiplies 64 rows by N columns, 32 bytes deep, while it does other work.
// Warp w has rows 16w to 16w + 15, and d[4j..4j + 3] are laid out for columns 8j on as in Mma.

// wgmma's descriptor of an operand in shared memory. For a transposed operand, `panel_bytes` is the
// distance from one row's worth of columns to the next. The groups of 8 rows start `group_rows`
// apart. The swizzle is a function of the address, so an operand may start at any row of a tile.
__device__ __forceinline__ uint64_t MatrixDescriptor(uint32_t tile, int panel_bytes = kVectorBytes,
                                                     int row_bytes = kRowBytes,
                                                     int group_rows = 8) {
  const uint64_t swizzle = row_bytes == 128 ? 1 : (row_bytes == 64 ? 2 : 3);
  constexpr int kUnit = 16, kAddressMask = 0x3FFFF;  // All three fields count units of 16 bytes.
  const uint32_t start = (tile & kAddressMask) / kUnit, leading_offset = panel_bytes / kUnit;
  const uint64_t stride_offset = group_rows * row_bytes / kUnit;
  return swizzle << 62 | stride_offset << 32 | (leading_offset << 16 | start);
}

// Keeps the compiler from moving uses of d across this point.
template <int kCount>
__device__ __forceinline__ void PinRegisters(float (&d)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
template <int kCount>
__device__ __forceinline__ void PinRegisters(int (&d)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(d[i])::"memory");
}

template <int = 0>
__device__ __forceinline__ void FenceWgmma() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <int = 0>
__device__ __forceinline__ void CommitWgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void AwaitWgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Inline assembly wants every register named, so each width is spelt out by the preprocessor.
// clang-format off
#define DOPPIO_D4(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define DOPPIO_D16(c, i) DOPPIO_D4(c, i), DOPPIO_D4(c, i + 4), DOPPIO_D4(c, i + 8), DOPPIO_D4(c, i + 12)
#define DOPPIO_D_32(c) DOPPIO_D16(c, 0)
#define DOPPIO_D_64(c) DOPPIO_D_32(c), DOPPIO_D16(c, 16)
#define DOPPIO_D_96(c) DOPPIO_D_64(c), DOPPIO_D16(c, 32)
#define DOPPIO_D_128(c) DOPPIO_D_96(c), DOPPIO_D16(c, 48)
#define DOPPIO_D_192(c) DOPPIO_D_128(c), DOPPIO_D16(c, 64), DOPPIO_D16(c, 80)
#define DOPPIO_D_256(c) DOPPIO_D_192(c), DOPPIO_D16(c, 96), DOPPIO_D16(c, 112)
#define DOPPIO_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" \
  #t "8,%" #t "9"
#define DOPPIO_TO_9 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define DOPPIO_TO_39 DOPPIO_TO_9 DOPPIO_TEN(1) DOPPIO_TEN(2) DOPPIO_TEN(3)
#define DOPPIO_TO_59 DOPPIO_TO_39 DOPPIO_TEN(4) DOPPIO_TEN(5)
#define DOPPIO_TO_89 DOPPIO_TO_59 DOPPIO_TEN(6) DOPPIO_TEN(7) DOPPIO_TEN(8)
#define DOPPIO_NAMES_32 DOPPIO_TO_9 ",%10,%11,%12,%13,%14,%15"
#define DOPPIO_NAMES_64 DOPPIO_TO_9 DOPPIO_TEN(1) DOPPIO_TEN(2) ",%30,%31"
#define DOPPIO_NAMES_96 DOPPIO_TO_39 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define DOPPIO_NAMES_128 DOPPIO_TO_59 ",%60,%61,%62,%63"
#define DOPPIO_NAMES_192 DOPPIO_TO_89 ",%90,%91,%92,%93,%94,%95"
#define DOPPIO_NAMES_256 DOPPIO_TO_89 DOPPIO_TEN(9) DOPPIO_TEN(10) DOPPIO_TEN(11) \
  ",%120,%121,%122,%123,%124,%125,%126,%127"
#define DOPPIO_WGMMA(n, c, shape, operands, ...)                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n shape " {" DOPPIO_NAMES_##n "}, "            \
               operands ";" : DOPPIO_D_##n(c) : __VA_ARGS__)
// p to t are the numbers of the operands after d.
#define DOPPIO_DEFINE_WGMMA(n, p, q, r, s, t)                                                      \
  template <class T, int kTransposed = 0>                                                          \
  __device__ __forceinline__ void Wgmma(Sum<T> (&d)[n / 2], uint64_t a, uint64_t b) {              \
    if constexpr (std::is_same_v<T, uint8_t>) {                                                    \
      DOPPIO_WGMMA(n, "+r", "k32.s32.u8.s8", "%" #p ", %" #q ", 1", "l"(a), "l"(b));               \
    } else if constexpr (std::is_same_v<T, float>) {                                               \
      DOPPIO_WGMMA(n, "+f", "k8.f32.tf32.tf32", "%" #p ", %" #q ", 1, 1, 1", "l"(a), "l"(b));      \
    } else if constexpr (std::is_same_v<T, __half>) {                                              \
      DOPPIO_WGMMA(n, "+f", "k16.f32.f16.f16", "%" #p ", %" #q ", 1, 1, 1, %" #r ", %" #r,         \
                   "l"(a), "l"(b), "n"(kTransposed));                                              \
    } else {                                                                                       \
      DOPPIO_WGMMA(n, "+f", "k16.f32.bf16.bf16", "%" #p ", %" #q ", 1, 1, 1, %" #r ", %" #r,       \
                   "l"(a), "l"(b), "n"(kTransposed));                                              \
    }                                                                                              \
  }                                                                                                \
  template <class T>                                                                               \
  __device__ __forceinline__ void Wgmma(float (&d)[n / 2], const uint32_t (&a)[4],                 \
                                        uint64_t b) {                                              \
    DOPPIO_WGMMA(n, "+f", "k8.f32.tf32.tf32", "{%" #p ",%" #q ",%" #r ",%" #s "}, %" #t ", 1, 1, 1", \
                 "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                              \
  }
DOPPIO_DEFINE_WGMMA(32, 16, 17, 18, 19, 20)
DOPPIO_DEFINE_WGMMA(64, 32, 33, 34, 35, 36)
DOPPIO_DEFINE_WGMMA(96, 48, 49, 50, 51, 52)
DOPPIO_DEFINE_WGMMA(128, 64, 65, 66, 67, 68)
DOPPIO_DEFINE_WGMMA(192, 96, 97, 98, 99, 100)
DOPPIO_DEFINE_WGMMA(256, 128, 129, 130, 131, 132)
// clang-format on

}  // namespace doppio::cuda
