// The matrix product on which direct convolution, Winograd and MatMul are all built, and the
// routines that pack its right operand.
#pragma once

#include "engines/cpu/simd/sink.h"

namespace doppio::cpu {

// A packed matrix is a series of panels, so that the micro-kernel reads it straight through. Each
// is [depth][PanelWidth()], except the last, which is only as many whole vectors wide as it needs
// to be, and is padded with zeros.
int PanelWidth();

struct Features {
  DType integers = DType::kFloat;
  bool bf16 = false, amx = false;
};

// What an integer Product multiplies: bytes with VNNI or NEON's dot products, shorts with AVX2, or
// else floats.
DType IntegerType();

// Whether this CPU multiplies in bf16, and whether it has AMX's tiles for that and for bytes.
bool HasBf16();
bool HasAmx();

// sink = a * b, where a(i, k) = a[row_offsets[i] + depth_offsets[k]]. The two tables make a
// transposed matrix, or all the windows of an image, without a copy.
struct Product {
  static constexpr int kTileRows = 6;
  static constexpr int kRun = 64;
  // AMX takes this many words of depth at once, and may read that far beyond a Narrow b.
  static constexpr int kAmxDepth = 16;

  int rows = 0, columns = 0, depth = 0;
  const float* a = nullptr;
  const int* row_offsets = nullptr;
  const int* depth_offsets = nullptr;  // Absent for 0, 1, 2...
  // Whether to look for zeros in a, as a ReLU leaves, and skip them if there are enough. It needs
  // depth offsets that are consecutive within each kRun.
  bool skips_zeros = false;
  const float* b = nullptr;  // Packed. What follows it in memory is prefetched.
  bool in_bf16 = false;      // As b's Pack had it. Then a is rounded too, and best has long runs.
  Sink sink;
  const int* sink_rows = nullptr;  // Absent for 0, 1, 2...
  // For several products that differ only by these distances.
  struct {
    int count = 1;
    int64_t a = 0, b = 0, sink = 0;
  } batch;

  // With these, each float of a and b is a word of four bytes, two shorts or two bf16, and a's
  // offsets count bytes and rise from row to row. Of integers only a's bytes are unsigned; their
  // sums are exact, and give scale * (start + sum).
  struct Narrow {
    DType type;
    const int32_t* starts;  // For each column, padded to whole vectors.
    const float* scales;    // Likewise.
    Codes residual, y;  // In place of the sink's. Bytes stand in for shorts, and y may be floats.
  };
  const Narrow* narrow = nullptr;

  void Run() const;
};

// sink's row 0 = a * b for a single row a, reading only the rows of b that meet no zero.
struct RowProduct {
  static constexpr int kMaxColumns = 2048;

  int columns = 0, depth = 0;
  const float* a = nullptr;
  ConstMatrix b;  // Its rows are padded to whole vectors.
  Sink sink;

  void Run() const;
};

// The same for so few columns that they would leave most of a vector idle. Each is a row of b.
struct DotProducts {
  int columns = 0, depth = 0;
  const float* a = nullptr;
  ConstMatrix b;
  Sink sink;

  void Run() const;
};

// to[j][i] = from[i][j], where row i is from[row_indices[i]] if there is such a table.
struct Transpose {
  int rows = 0, columns = 0;
  ConstMatrix from;
  const int* row_indices = nullptr;
  Matrix<float> to;
  bool pads = false;  // Whether to fill up to's rows to whole vectors with zeros.
  // For several matrices, whose results follow one another.
  int repeats = 1;
  int64_t repeat_stride = 0;

  void Run() const;
};

// Packs the matrix b(k, j) = from[k][j], or if it is transposed, from[j][k].
struct Pack {
  int depth = 0, columns = 0;
  ConstMatrix from;
  bool transposed = false;
  const int* row_indices = nullptr;  // Unless it is transposed: which row of `from` each k means.
  float* to = nullptr;
  int panel = PanelWidth();
  // Each word of a panel then has a pair of its rows, padded with zeros to whole tiles. With less
  // depth than Product::kAmxDepth there is no room for that, and both sides stay floats.
  bool in_bf16 = false;

  void Run() const;
};

}  // namespace doppio::cpu
