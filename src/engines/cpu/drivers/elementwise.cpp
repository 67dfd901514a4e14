// Map, Reduce, Copy, Random, Transform and Update.
#include "engines/cpu/drivers/drivers.h"

#include "engines/cpu/simd/product.h"
#include "engines/cpu/simd/runs.h"
#include "ops/shapes.h"
#include "ops/transform.h"

namespace doppio::cpu {
namespace {

constexpr int kMaxRun = 2048;

bool AreFloats(std::initializer_list<Value> values) {
  return std::ranges::all_of(values,
                             [](Value v) { return v == nullptr || v->type == DType::kFloat; });
}

// Neighbouring runs along the innermost axis of a nest, with at most kMaxRun values in all.
struct Runs {
  LoopNest::Offsets at;
  int rows, count;
};

int64_t StrideOf(const LoopNest& nest, int tensor) { return nest.stride[tensor][nest.rank - 1]; }
int64_t PitchOf(const LoopNest& nest, int tensor) {
  return nest.stride[tensor][Max(nest.rank - 2, 0)];
}

// Calls visit(Runs) to cover a range of the nest.
template <class Visit>
void ForRuns(const LoopNest& nest, Range range, const Visit& visit) {
  const int inner = nest.size[nest.rank - 1], outer = nest.rank > 1 ? nest.size[nest.rank - 2] : 1;
  for (int i = range.first; i < range.end();) {
    const int left = Min(range.end() - i, kMaxRun), count = Min(inner - i % inner, left);
    const int rows = count < inner ? 1 : Min(left / inner, outer - i / inner % outer);
    visit(Runs{nest.At(i), rows, count});
    i += rows * count;
  }
}

// y = f(x...), where x[k] is tensor first + k of the nest. What is broadcast or strided along a run
// is first laid out.
void Evaluate(const Function& f, const std::array<Value, 3>& x, const LoopNest& nest, int first,
              const Runs& runs, const Matrix<float>& y) {
  float laid_out[3][kMaxRun];
  const int count = runs.count;
  MapRun run{.f = f, .count = count, .y = y.data, .rows = runs.rows, .y_pitch = y.pitch};
  bool is_one_run = y.pitch == count;
  for (int k = 0; k < 3 && x[k] != nullptr; ++k) {
    const ConstMatrix from{x[k]->As() + runs.at.of[first + k], PitchOf(nest, first + k)};
    const int64_t stride = StrideOf(nest, first + k);
    const Matrix<float> to{laid_out[k], count};
    for (int row = 0; stride != 1 && row < runs.rows; ++row) {
      if (stride == 0) std::fill_n(to[row], count, *from[row]);
      for (int i = 0; stride > 1 && i < count; ++i) to[row][i] = from[row][i * stride];
    }
    run.x[k] = stride == 1 ? from.data : to.data;
    run.x_pitch[k] = stride == 1 ? from.pitch : count;
    is_one_run = is_one_run && run.x_pitch[k] == count;
  }
  if (is_one_run) run.count *= std::exchange(run.rows, 1);
  run.Run();
}

std::optional<Kernel> MapKernel(const Function& f, const std::array<Value, 3>& x, Value y) {
  if (!AreFloats({y, x[0], x[1], x[2]})) return std::nullopt;
  const LoopNest nest(y->shape, {y, x[0], x[1], x[2]});
  if (nest.count() > 1 && nest.stride[0][nest.rank - 1] != 1) return std::nullopt;
  const auto run = [=](const KernelContext& /*context*/) {
    const auto map = [&](const Runs& runs) {
      Evaluate(f, x, nest, 1, runs, {y->As() + runs.at.of[0], PitchOf(nest, 0)});
    };
    // A copy that one core does alone fetches half its rows from another: 0.11 against 0.06 ms
    // over ShuffleNet on two cores.
    const double cycles = (f.Is<fn::Identity>() ? 2 : 0.5) + 60.0 / nest.size[nest.rank - 1];
    ParallelRanges(
        nest.count(), cycles, [&](Range range) { ForRuns(nest, range, map); }, 16);
  };
  return Kernel{run, 0, x[0]};
}

// Each task sums a part of the domain into doubles of its own.
std::optional<Kernel> ReduceKernel(const Reduce& op) {
  if (!AreFloats({op.y, op.x[0], op.x[1], op.x[2]}) || op.domain.Count() == 0) return std::nullopt;
  const LoopNest nest(op.domain, {op.x[0], op.x[1], op.x[2], op.y});
  const int64_t outputs = op.y->count();
  const Partition parts(nest.count(), Min<int64_t>(TaskCount(static_cast<double>(nest.count())),
                                                   nest.count() / outputs / 4));
  const auto run = [=, &op](const KernelContext& context) {
    const Matrix<double> partials{static_cast<double*>(context.scratch), RoundUp(outputs, 8)};
    ParallelTasks(parts.parts(), [&](int64_t part, int /*thread*/) {
      std::fill_n(partials[part], outputs, 0.0);
      ForRuns(nest, parts[part], [&](const Runs& runs) {
        float terms[kMaxRun];
        Evaluate(op.f, op.x, nest, 0, runs, {terms, runs.count});
        SumRun{.rows = runs.rows,
               .count = runs.count,
               .terms = terms,
               .sums = partials[part] + runs.at.of[3],
               .pitch = PitchOf(nest, 3),
               .stride = StrideOf(nest, 3)}
            .Run();
      });
    });
    ParallelRanges(outputs, parts.parts(), [&](Range range) {
      for (int i = range.first; i < range.end(); ++i) {
        double sum = 0;
        for (int part = 0; part < parts.parts(); ++part) sum += partials[part][i];
        op.y->As()[i] = static_cast<float>(sum);
      }
    });
  };
  return Kernel{run, sizeof(double) * parts.parts() * RoundUp(outputs, 8)};
}

// Many small matrices of two rows, as in a shuffle of channels, are too small for Transpose.
Kernel InterleaveKernel(const Copy& op, const LoopNest& nest) {
  return {[&op, nest](const KernelContext& /*context*/) {
    const int64_t columns = nest.size[1];
    // Mostly the cost of fetching it from another core, which each is spared by doing its own rows.
    ParallelRanges(nest.size[0], 8.0 * static_cast<double>(columns), [&](Range range) {
      for (int matrix = range.first; matrix < range.end(); ++matrix) {
        const float* first = op.x->As() + matrix * nest.stride[1][0];
        const float* second = first + nest.stride[1][2];
        float* __restrict to = op.y->As() + matrix * nest.stride[0][0];
        for (int64_t column = 0; column < columns; ++column) {
          to[2 * column] = first[column];
          to[2 * column + 1] = second[column];
        }
      }
    });
  }};
}

// A change of layout: x runs along the second axis from the end of y's order.
std::optional<Kernel> TransposeKernel(const Copy& op) {
  if (!AreFloats({op.x, op.y})) return std::nullopt;
  const LoopNest nest(op.y->shape, {op.y, op.x});
  const int inner = nest.rank - 1, outer = nest.rank - 2;
  if (outer < 0 || nest.stride[0][inner] != 1 || nest.stride[1][outer] != 1) return std::nullopt;
  if (nest.rank == 3 && nest.size[2] == 2 && nest.stride[0][1] == 2)
    return InterleaveKernel(op, nest);
  return Kernel{[&op, nest, inner, outer](const KernelContext& /*context*/) {
    const int rows = nest.size[inner], columns = nest.size[outer];
    const Grid grid = Grid::For(1, {rows, 16, 1024}, {columns, 16, 1024});
    const double cycles = 0.5 * grid.rows.longest() * grid.columns.longest() + 50;
    ParallelRanges(nest.count() / rows / columns * grid.blocks(), cycles, [&](Range range) {
      for (int task = range.first; task < range.end(); ++task) {
        const auto [down, across] = grid[task % grid.blocks()];
        const LoopNest::Offsets at =
            nest.At((task / grid.blocks() * columns + across.first) * rows + down.first);
        Transpose{.rows = down.count,
                  .columns = across.count,
                  .from = {op.x->As() + at.of[1], nest.stride[1][inner]},
                  .to = {op.y->As() + at.of[0], nest.stride[0][outer]}}
            .Run();
      }
    });
  }};
}

std::optional<Kernel> RandomKernel(const Random& op) {
  if (!AreFloats({op.y}) || !op.y->IsDense(Layout::kChannelsLast)) return std::nullopt;
  return Kernel{[&op](const KernelContext& /*context*/) {
    const int quads = Int(op.y->count() / 4);
    float* y = op.y->As();
    ParallelRanges(quads, 15, [&](Range range) {
      RandomRun{op, static_cast<uint32_t>(range.first), range.count, y + int64_t{4} * range.first}
          .Run();
    });
    float last[4];
    RandomRun{op, static_cast<uint32_t>(quads), 1, last}.Run();
    std::copy_n(last, op.y->count() % 4, y + int64_t{4} * quads);
  }};
}

template <class Pixel>
void TransformRow(const Transform& op, int item, int row) {
  const Shape &from = op.pixels->strides, &to = op.y->strides;
  const int32_t* placement = op.placements->As<int32_t>() + int64_t{3} * item;
  const int64_t width = op.y->shape[3];
  const int64_t step = placement[2] != 0 ? -to[3] : to[3];
  static constexpr float kNoMean = 0;
  const int64_t plane = op.mean != nullptr ? op.mean->shape.Count(1) : 0;
  const int64_t mean_step = plane > 1 ? 1 : 0;
  const float* mean = op.mean != nullptr ? op.mean->As() : &kNoMean;
  if (plane > 1) mean += (placement[0] + row) * op.mean->shape[2] + placement[1];
  for (int64_t c = 0; c < op.y->channels(); ++c, mean += plane) {
    const float scale = op.scale->As()[c];
    const Pixel* pixels = op.pixels->As<Pixel>() + item * from[0] + c * from[1] + row * from[2];
    float* y =
        op.y->As() + item * to[0] + c * to[1] + row * to[2] + (step < 0 ? (1 - width) * step : 0);
    for (int64_t i = 0; i < width; ++i) {
      y[i * step] = (static_cast<float>(pixels[i * from[3]]) - mean[i * mean_step]) * scale;
    }
  }
}

Kernel TransformKernel(const Transform& op) {
  return {[&op](const KernelContext& /*context*/) {
    const int height = Int(op.y->shape[2]);
    const auto transform =
        op.pixels->type == DType::kByte ? TransformRow<uint8_t> : TransformRow<float>;
    const double cycles = 1.5 * static_cast<double>(op.y->channels() * op.y->shape[3]);
    ParallelRanges(op.y->items() * height, cycles, [&](Range range) {
      for (int i = range.first; i < range.end(); ++i) transform(op, i / height, i % height);
    });
  }};
}

std::optional<Kernel> UpdateKernel(const Update& op) {
  constexpr int kPiece = 4096;
  static const std::vector<float> kZeros(kPiece);
  std::vector<std::pair<const Update::Entry*, Range>> pieces;
  double weights = 0;
  for (const Update::Entry& entry : op.entries) {
    if (entry.gradient != nullptr && !entry.gradient->IsDense(Layout::kPlain)) return std::nullopt;
    const Partition cut = Partition::AtMost(entry.weights->count(), kPiece, 16);
    for (int part = 0; part < cut.parts(); ++part) pieces.emplace_back(&entry, cut[part]);
    weights += static_cast<double>(entry.weights->count());
  }
  return Kernel{[&op, pieces, weights](const KernelContext& /*context*/) {
    ParallelRanges(
        std::ssize(pieces), weights / static_cast<double>(pieces.size()), [&](Range range) {
          for (int i = range.first; i < range.end(); ++i) {
            const auto& [entry, piece] = pieces[i];
            const float* gradient =
                entry->gradient != nullptr ? entry->gradient->As() + piece.first : kZeros.data();
            UpdateRun{op, *entry, piece.first, piece.count, gradient}.Run();
          }
        });
  }};
}

}  // namespace

Implementations ElementwiseImplementations() {
  const auto map = [](const Map& op) { return MapKernel(op.f, op.x, op.y); };
  const auto copy = [](const Copy& op) { return MapKernel(fn::Identity{}, {op.x}, op.y); };
  return {Implement<Map>("map", map),
          Implement<Reduce>("reduce", ReduceKernel),
          Implement<Copy>("transpose", TransposeKernel),
          Implement<Copy>("copy", copy),
          Implement<Random>("random", RandomKernel),
          Implement<Transform>("transform", TransformKernel),
          Implement<Update>("update", UpdateKernel)};
}

}  // namespace doppio::cpu
