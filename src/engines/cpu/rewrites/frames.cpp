// The rewrite of drivers/frames.h.
#include "engines/cpu/drivers/frames.h"

#include <map>
#include <numeric>

#include "ops/build.h"
#include "ops/conv.h"
#include "ops/pool.h"
#include "ops/shapes.h"

namespace doppio::cpu {
namespace {

// The shape of a volume's frames.
Shape FramesShape(const Shape& volume) {
  return Shape{volume[0] * volume[2], volume[1]} + volume.Sub(3);
}

// A volume with the pixels of each frame in one row.
Shape RowsShape(const Shape& volume) { return volume.Sub(0, 3) + Shape{volume.Count(3)}; }

Window WithinFrames(const Window& window) {
  Window rest{window.rank - 1};
  std::copy_n(window.axis + 1, rest.rank, rest.axis);
  return rest;
}

Window AcrossFrames(const Window& window) { return {2, {window.axis[0]}}; }

bool IsPointwise(const Window& window) { return window == Window{window.rank}; }

class FrameRewriter {
 public:
  explicit FrameRewriter(Graph& graph) : graph_(graph) {}

  void Run() {
    graph_.ForEach([&](Op& op) {
      const auto is_empty = [](const Operand& operand) { return operand.value()->count() == 0; };
      const auto restate = [&](const auto* fields) {
        if (fields == nullptr || fields->window.rank <= 2) return;
        if (std::ranges::any_of(op.operands(), is_empty)) return;
        graph_.InsertBefore(op);
        Restate(op, *fields);
      };
      restate(op.As<Conv>());
      restate(op.As<ConvDataGrad>());
      restate(op.As<Pool>());
    });
  }

 private:
  // [channels, channels of a group, taps across frames, ...] is also the filter of stacked frames.
  Value StackedFilter(Value w) {
    return Reshaped(graph_, w, Shape{w->shape[0], w->shape.Count(1, 3)} + w->shape.Sub(3));
  }

  // Null if it would be too large.
  Value NewStack(Value volume, const WindowAxis& axis, int64_t outputs) {
    const Shape shape =
        FramesShape(volume->shape.With(1, volume->channels() * axis.kernel).With(2, outputs));
    return shape.Count() <= kMaxCount ? graph_.NewTensor(shape) : nullptr;
  }

  void Restate(Op& op, Conv conv) {
    const Window window = conv.window;
    if (IsPointwise(WithinFrames(window))) {
      conv.w = Reshaped(graph_, conv.w, RowsShape(conv.w->shape));
      return RunAcrossFrames(op, conv);
    }
    if (IsPointwise(AcrossFrames(window))) {
      conv.x = Frames(conv.x);
    } else {
      Value stacked = NewStack(conv.x, window.axis[0], conv.y->shape[2]);
      if (stacked == nullptr) return;
      graph_.Add(StackFrames{window.axis[0], std::exchange(conv.x, stacked), stacked});
    }
    conv.w = StackedFilter(conv.w);
    Value y = conv.y;
    ReplaceByView(op, AddWithinFrames(conv), y);
  }

  void Restate(Op& op, const ConvDataGrad& deconv) {
    const WindowAxis axis = deconv.window.axis[0];
    Value stacked = NewStack(deconv.dx, axis, deconv.dy->shape[2]);
    if (stacked == nullptr) return;
    Value frames = Frames(deconv.dy), w = StackedFilter(deconv.w);
    graph_.Add(ConvDataGrad{WithinFrames(deconv.window), deconv.groups, frames, w, stacked});
    if (deconv.epilogue.empty()) {
      graph_.Replace(op, UnstackFrames{axis, deconv.dx, stacked});
      return;
    }
    Normalize finish{{.x = graph_.NewTensor(deconv.dx->shape)}, deconv.dx, deconv.epilogue};
    finish.norm.shift = std::exchange(finish.epilogue.bias, nullptr);
    graph_.Add(UnstackFrames{axis, finish.norm.x, stacked});
    graph_.Replace(op, finish);
  }

  // A maximum is that of each frame's maximum, with the same winner of a tie; and so is an average.
  void Restate(Op& op, Pool pool) {
    if (pool.argmax != nullptr) return;
    if (!IsPointwise(WithinFrames(pool.window))) {
      Pool within = pool;
      within.x = Frames(pool.x);
      if (IsPointwise(AcrossFrames(pool.window)))
        return ReplaceByView(op, AddWithinFrames(within), pool.y);
      within.epilogue = {};
      within.y = pool.x = graph_.NewTensor(pool.y->shape.With(2, pool.x->shape[2]));
      graph_.Add(ViewAs(AddWithinFrames(within), pool.x));
    }
    RunAcrossFrames(op, pool);
  }

  // For an op whose x is frames already. Returns the frames of its result.
  template <class T>
  Value AddWithinFrames(T fields) {
    fields.window = WithinFrames(fields.window);
    fields.y = graph_.NewTensor(FramesShape(fields.y->shape));
    if (Value& residual = fields.epilogue.residual) residual = Frames(residual);
    graph_.Add(fields);
    return fields.y;
  }

  template <class T>
  void RunAcrossFrames(Op& op, T fields) {
    Value y = std::exchange(fields.y, graph_.NewTensor(RowsShape(fields.y->shape)));
    fields.window = AcrossFrames(fields.window);
    fields.x = Reshaped(graph_, fields.x, RowsShape(fields.x->shape));
    if (Value& residual = fields.epilogue.residual)
      residual = Reshaped(graph_, residual, fields.y->shape);
    graph_.Add(fields);
    graph_.Replace(op, Reshape{fields.y, y});
  }

  // Makes y the same elements as x in channels-last order, but for the last op, which it returns.
  // All of them become views.
  Transpose ViewAs(Value x, Value y) {
    const auto channels_last = [](const Shape& shape) {
      return shape.Sub(0, 1) + shape.Sub(2) + shape.Sub(1, 2);
    };
    std::vector<int> to_last(x->rank()), from_last(y->rank());
    std::iota(to_last.begin(), to_last.end(), 0);
    std::rotate(to_last.begin() + 1, to_last.begin() + 2, to_last.end());
    std::iota(from_last.begin(), from_last.end(), 0);
    std::rotate(from_last.begin() + 1, from_last.end() - 1, from_last.end());
    Value turned = graph_.NewTensor(channels_last(x->shape));
    graph_.Add(Transpose{to_last, x, turned});
    return {from_last, Reshaped(graph_, turned, channels_last(y->shape)), y};
  }

  void ReplaceByView(Op& op, Value frames, Value volume) {
    frames_[volume] = frames;
    graph_.Replace(op, ViewAs(frames, volume));
  }

  // An op that follows another on frames reads those themselves, so that the two can fuse.
  Value Frames(Value volume) {
    Value& frames = frames_[volume];
    if (frames == nullptr)
      graph_.Add(ViewAs(volume, frames = graph_.NewTensor(FramesShape(volume->shape))));
    return frames;
  }

  Graph& graph_;
  std::map<Value, Value> frames_;
};

}  // namespace

void RestateByFrames(Graph& graph) { FrameRewriter(graph).Run(); }

void DifferentiateFrames(const Op& op, Gradients& gradients) {
  Graph& graph = gradients.graph();
  if (const auto* stack = op.As<StackFrames>()) {
    Value dx = graph.NewTensor(stack->volume->shape);
    graph.Add(UnstackFrames{stack->axis, dx, gradients.Of(stack->stacked)});
    gradients.Accumulate(stack->volume, dx);
  } else if (const auto* unstack = op.As<UnstackFrames>()) {
    Value dx = graph.NewTensor(unstack->stacked->shape);
    graph.Add(StackFrames{unstack->axis, gradients.Of(unstack->volume), dx});
    gradients.Accumulate(unstack->stacked, dx);
  }
}

}  // namespace doppio::cpu
