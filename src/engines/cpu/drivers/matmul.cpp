// InnerProduct and its gradients.
#include "engines/cpu/drivers/drivers.h"

#include "engines/cpu/simd/product.h"
#include "engines/cpu/simd/runs.h"
#include "ops/matmul.h"

namespace doppio::cpu {
namespace {

int RowsOf(const MatMul& op) { return Int(op.a->shape[op.transpose_a ? 1 : 0]); }
int ColumnsOf(const MatMul& op) { return Int(op.b->shape[op.transpose_b ? 0 : 1]); }
bool HasWork(const MatMul& op) { return op.a->count() > 0 && op.b->count() > 0; }

// One row by so few weights that they stay in the cache, as in the head of a small classifier.
bool IsFewDots(const MatMul& op) {
  constexpr int64_t kMostWeights = 1 << 15;
  return HasWork(op) && RowsOf(op) == 1 && op.transpose_b && ColumnsOf(op) < 16 &&
         op.b->count() <= kMostWeights;
}

std::optional<Kernel> DotsKernel(const MatMul& op) {
  if (!IsFewDots(op)) return std::nullopt;
  return Kernel{[&op](const KernelContext& /*context*/) {
    ParallelTasks(1, [&](int64_t /*task*/, int /*thread*/) {
      DotProducts{ColumnsOf(op),
                  Int(op.depth()),
                  op.a->As(),
                  {op.b->As(), op.depth()},
                  SinkOf(MatrixOf(op.y), op.epilogue)}
          .Run();
    });
  }};
}

// A block of b, packed.
Pack BlockOfB(const MatMul& op, const float* b, Range depth, Range columns, float* to,
              bool in_bf16) {
  const ConstMatrix whole{b, op.b->pitch()};
  return {.depth = depth.count,
          .columns = columns.count,
          .from = op.transpose_b ? whole.From(columns.first, depth.first)
                                 : whole.From(depth.first, columns.first),
          .transposed = op.transpose_b,
          .to = to,
          .in_bf16 = in_bf16};
}

// A MatMul whose b is constant. For one row of a it is in wide strips, each a plain matrix, and
// otherwise it is packed. The kernel is bound by reading it, so RowProduct skips what it can.
struct PackedMatMul {
  static constexpr const char* kKind = "PackedMatMul";
  Partition strips;
  Value a = nullptr, packed = nullptr, y = nullptr;
  Epilogue epilogue;
  bool in_bf16 = false;

  void Declare(Operands& operands) {
    operands.Read(a, Role::kMatrix);
    operands.Read(packed, Role::kOwn);
    epilogue.Declare(operands, Role::kMatrix);
    operands.Write(y, Role::kProduct);
  }
};

void PackAhead(Graph& graph, Op& op, const MatMul& product, bool in_bf16) {
  const int depth = Int(product.depth()), columns = ColumnsOf(product);
  const bool is_row = RowsOf(product) == 1;
  const int threads = Min(ThreadCount(), TaskCount(0.2 * depth * columns));
  const Partition strips =
      is_row ? Partition(columns, RoundUp(CeilDiv(columns, RowProduct::kMaxColumns), threads), 16)
             : Partition::AtMost(columns, 4 * PanelWidth(), PanelWidth());
  const auto pack = [=](const float* b, float* packed) {
    ParallelTasks(strips.parts(), [&](int64_t strip, int /*thread*/) {
      Pack block = BlockOfB(product, b, {0, depth}, strips[strip],
                            packed + int64_t{strips[strip].first} * depth, in_bf16 && !is_row);
      if (is_row) block.panel = RoundUp(block.columns, Lanes());
      block.Run();
    });
  };
  graph.InsertBefore(op);
  Value packed = Packed(graph, product.b, int64_t{RoundUp(columns, Lanes())} * depth, pack,
                        {'M', product.transpose_b, is_row, strips.parts(), in_bf16});
  graph.Replace(op, PackedMatMul{strips, product.a, packed, product.y, product.epilogue, in_bf16});
}

Kernel PackedKernel(const PackedMatMul& op) {
  const int rows = Int(op.a->shape[0]), depth = Int(op.a->shape[1]);
  const Grid grid = rows == 1 ? Grid{Partition(1, 1), op.strips}
                              : ProductGrid(rows, Int(op.y->shape[1]), depth, op.in_bf16);
  return {[=, &op, offsets = Multiples(rows, depth)](const KernelContext& /*context*/) {
    ParallelTasks(grid.blocks(), [&](int64_t task, int /*thread*/) {
      const auto [down, across] = grid[task];
      const float* b = op.packed->As() + int64_t{across.first} * depth;
      const Sink sink = SinkOf(MatrixOf(op.y), op.epilogue).From(down.first, across.first);
      if (rows == 1) {
        RowProduct{across.count, depth, op.a->As(), {b, RoundUp(across.count, Lanes())}, sink}
            .Run();
        return;
      }
      Product{.rows = down.count,
              .columns = across.count,
              .depth = depth,
              .a = op.a->As(),
              .row_offsets = &offsets[down.first],
              .skips_zeros = true,
              .b = b,
              .in_bf16 = op.in_bf16,
              .sink = sink}
          .Run();
    });
  }};
}

// Any MatMul. A task packs each block of b just before its use, shaped to read b in long rows.
class BlockedProduct {
 public:
  static constexpr int kSlice = UpdatingMatMul::kMostDepth, kRowsWorthRounding = 16;

  BlockedProduct(const MatMul& op, bool in_bf16)
      : op_(op),
        in_bf16_(in_bf16 && RowsOf(op) >= kRowsWorthRounding),
        slices_(Partition::AtMost(op.depth(), op.transpose_a || op.transpose_b ? kSlice : 64,
                                  Product::kRun)),
        grid_(Grid::For(
            Min(2 * ThreadCount(),
                TaskCount(ProductCycles(Max(RowsOf(op), 8), ColumnsOf(op), Int(op.depth())))),
            {RowsOf(op), 48, 256},
            {ColumnsOf(op), WideColumns(), slices_.longest() > 64 ? 128 : 1024})),
        pitch_(op.transpose_a ? OddLines(slices_.longest()) : op.depth()),
        offsets_(Multiples(grid_.rows.longest(), pitch_)) {}

  void operator()(const KernelContext& /*context*/) const {
    ParallelTasks(grid_.blocks(), [&](int64_t task, int /*thread*/) {
      const auto [rows, columns] = grid_[task];
      const auto [a, b] = ThreadScratch(AFloats(), BFloats());
      const Sink sink = SinkOf(MatrixOf(op_.y), op_.epilogue).From(rows.first, columns.first);
      for (int slice = 0; slice < slices_.parts(); ++slice) {
        Product product = Prepare(rows, columns, slices_[slice], a, b);
        product.sink = sink.Term(slice == 0, slice == slices_.parts() - 1);
        product.Run();
      }
    });
  }

  // The product is the gradient of the update's one entry, and never leaves the cache.
  void RunInto(const Update& update) const {
    const int height = in_bf16_ ? 32 : 24;  // Whole tiles.
    const Range depth{0, Int(op_.depth())};
    ParallelTasks(grid_.blocks(), [&](int64_t task, int /*thread*/) {
      const auto [rows, columns] = grid_[task];
      const int64_t pitch = OddLines(columns.count);
      const auto [a, b, gradient] = ThreadScratch(AFloats(), BFloats(), height * pitch);
      Product product = Prepare(rows, columns, depth, a, b);
      product.sink = {{gradient, pitch}};
      for (int first = 0; first < rows.count; first += height) {
        product.rows = Min(height, rows.count - first);
        product.row_offsets = &offsets_[first];
        product.Run();
        for (int i = 0; i < product.rows; ++i) {
          const int64_t at = int64_t{rows.first + first + i} * ColumnsOf(op_) + columns.first;
          UpdateRun{update, update.entries[0], at, columns.count, gradient + i * pitch}.Run();
        }
      }
    });
  }

 private:
  int64_t AFloats() const { return op_.transpose_a ? grid_.rows.longest() * pitch_ : 0; }
  int64_t BFloats() const {
    return int64_t{RoundUp(grid_.columns.longest(), Lanes())} * slices_.longest();
  }

  Product Prepare(Range rows, Range columns, Range depth, float* a, float* b) const {
    BlockOfB(op_, op_.b->As(), depth, columns, b, in_bf16_).Run();
    const ConstMatrix whole = ConstMatrixOf(op_.a);
    if (op_.transpose_a) {
      Transpose{.rows = depth.count,
                .columns = rows.count,
                .from = whole.From(depth.first, rows.first),
                .to = {a, pitch_},
                .pads = true}
          .Run();
    }
    return {.rows = rows.count,
            .columns = columns.count,
            .depth = depth.count,
            .a = op_.transpose_a ? a : whole[rows.first] + depth.first,
            .row_offsets = offsets_.data(),
            .skips_zeros = true,
            .b = b,
            .in_bf16 = in_bf16_};
  }

  const MatMul& op_;
  bool in_bf16_;
  Partition slices_;
  Grid grid_;
  int64_t pitch_;  // Of a as the Product sees it.
  std::vector<int> offsets_;
};

}  // namespace

void RewriteMatMuls(Graph& graph, bool in_bf16) {
  JoinUpdates(graph, UpdatingMatMul::Of);
  graph.ForEach<MatMul>([&](Op& op, const MatMul& product) {
    if (HasWork(product) && !product.transpose_a && IsConstant(product.b) && !IsFewDots(product))
      PackAhead(graph, op, product, in_bf16);
  });
}

Implementations MatMulImplementations(bool in_bf16) {
  const auto blocked = [=](const MatMul& op) -> std::optional<Kernel> {
    if (!HasWork(op)) return std::nullopt;
    return Kernel{BlockedProduct(op, in_bf16), 0, op.epilogue.residual};
  };
  const auto updating = [=](const UpdatingMatMul& op) {
    return Kernel{[&op, product = BlockedProduct(op.gradient, in_bf16)](
                      const KernelContext& /*context*/) { product.RunInto(op.update); }};
  };
  return {Implement<PackedMatMul>("packed product", PackedKernel),
          Implement<UpdatingMatMul>("updating product", updating),
          Implement<MatMul>("dot products", DotsKernel),
          Implement<MatMul>("blocked product", blocked)};
}

}  // namespace doppio::cpu
