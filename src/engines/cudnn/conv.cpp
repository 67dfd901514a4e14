#include "engines/cudnn/conv.h"

#include <algorithm>

#include "core/error.h"
#include "engines/cuda/primitives/staging.h"
#include "engines/cudnn/backend.h"
#include "ops/conv.h"

namespace doppio::cudnn {
namespace {

constexpr int kPlans = 4;  // How far down cuDNN's own ranking the tuner looks.

struct Request {
  Unknown unknown;
  const Window& window;
  int groups;
  Value x, y;
};

// The filter must be dense and channels-last.
std::shared_ptr<const ConvPlan> PlanFor(const Request& request, Precision precision, int rank) {
  const auto& [unknown, window, groups, x, y] = request;
  if (window.rank > 3) return nullptr;
  Convolution c{unknown,
                x->type,
                x->type == DType::kFloat && precision != Precision::kTf32,
                {x->shape, x->pitch()},
                {{y->channels(), x->channels() / groups}, x->channels() / groups},
                {y->shape, y->pitch()}};
  for (int i = 0; i < window.rank; ++i) {
    const auto [kernel, stride, pad, dilation] = window.axis[i];
    const int64_t least =
        (y->shape[2 + i] - 1) * stride + dilation * (kernel - 1) + 1 - pad - x->shape[2 + i];
    const int64_t after = std::clamp<int64_t>(pad, least, least + stride - 1);
    if (pad < 0 || after < 0) return nullptr;
    c.w.shape.push_back(kernel);
    c.stride.push_back(stride);
    c.pad_before.push_back(pad);
    c.pad_after.push_back(after);
    c.dilation.push_back(dilation);
  }
  return ConvPlan::Find(c, rank);
}

// Computes x or y, and then applies the epilogue in a pass of its own.
std::optional<Kernel> MakeImage(const Request& request, Value w, const Epilogue& epilogue,
                                const cuda::ChannelStats& stats, Precision precision, int rank) {
  if (!w->IsDense(Layout::kChannelsLast) || w->shape[1] * request.groups != request.x->channels() ||
      w->RootOffset() % cuda::VectorLanes(w->type) != 0) {
    return std::nullopt;
  }
  const std::shared_ptr<const ConvPlan> plan = PlanFor(request, precision, rank);
  if (!plan) return std::nullopt;
  const Kernel finish =
      cuda::EpiloguePass(request.unknown == Unknown::kY ? request.y : request.x, epilogue, stats);
  const auto run = [=, x = request.x, y = request.y](const KernelContext& context) {
    plan->Run(context, x->data, w->data, y->data);
    finish.run(context);
  };
  return Kernel{run, std::max(plan->workspace_bytes(), finish.scratch_bytes)};
}

// cuDNN writes a gradient in its inputs' type, so that goes to scratch memory first.
std::optional<Kernel> MakeFilter(const Request& request, int64_t count, Precision precision,
                                 int rank,
                                 const std::function<void(const KernelContext&, void*)>& deliver) {
  const std::shared_ptr<const ConvPlan> plan = PlanFor(request, precision, rank);
  if (!plan) return std::nullopt;
  const auto run = [=, x = request.x, y = request.y](const KernelContext& context) {
    void* dw = static_cast<std::byte*>(context.scratch) + plan->workspace_bytes();
    plan->Run(context, x->data, dw, y->data);
    deliver(context, dw);
  };
  return Kernel{run, plan->workspace_bytes() + count * SizeOf(request.x->type)};
}

std::optional<Kernel> Make(const cuda::PackedConv& op, Precision precision, int rank) {
  if (op.spread[0] > 1 || op.spread[1] > 1 || op.NeedsPatches() || op.x->levels || op.pools_input)
    return std::nullopt;
  return MakeImage({Unknown::kY, op.window, op.groups, op.x, op.y}, op.w, op.epilogue, op.stats,
                   precision, rank);
}

std::optional<Kernel> Make(const Conv& op, Precision precision, int rank) {
  return MakeImage({Unknown::kY, op.window, op.groups, op.x, op.y}, op.w, op.epilogue, {},
                   precision, rank);
}

std::optional<Kernel> Make(const ConvDataGrad& op, Precision precision, int rank) {
  return MakeImage({Unknown::kX, op.window, op.groups, op.dx, op.dy}, op.w, op.epilogue, {},
                   precision, rank);
}

std::optional<Kernel> Make(const ConvWeightGrad& op, Precision precision, int rank) {
  const auto deliver = [&op](const KernelContext& context, void* data) {
    Tensor dw{op.dw->shape, DenseStrides(op.dw->shape, Layout::kChannelsLast), op.x->type};
    dw.data = data;
    cuda::CopyTensor(context, &dw, op.dw);
  };
  return MakeFilter({Unknown::kW, op.window, op.groups, op.x, op.dy}, op.dw->count(), precision,
                    rank, deliver);
}

std::optional<Kernel> Make(const cuda::PackedWeightGrad& op, Precision precision, int rank) {
  // Without tensor cores cuDNN offers transforms that it does not note as such, which err by 2e-4.
  if (precision == Precision::kFp32 || op.NeedsPatches()) return std::nullopt;
  if (op.x == op.dy) return std::nullopt;  // A covariance needs more than 16 bits.
  cuda::Packing packing = op.packing;
  packing.depth = static_cast<int>(op.x->channels()) / op.groups;
  const int pitch = packing.taps * packing.depth;
  const Kernel bias =
      op.bias_gradient != nullptr ? cuda::ChannelSum(op.dy, 1, op.bias_gradient) : Kernel{};
  const auto deliver = [=, &op](const KernelContext& context, void* data) {
    cuda::UnpackGradient(context, {data, op.x->type, 1, pitch}, packing, op.dw, nullptr);
    if (bias.run) bias.run(context);
  };
  std::optional<Kernel> kernel =
      MakeFilter({Unknown::kW, op.window, op.groups, op.x, op.dy}, int64_t{packing.rows} * pitch,
                 precision, rank, deliver);
  if (kernel) kernel->scratch_bytes = std::max(kernel->scratch_bytes, bias.scratch_bytes);
  return kernel;
}

template <class T>
bool HasViews(T op) {
  Operands operands;
  op.Declare(operands);
  return std::ranges::any_of(operands, [](const Operand& operand) {
    return operand.role == Role::kImage && operand.value()->base != nullptr &&
           operand.value()->pitch() > operand.value()->channels();
  });
}

template <class T>
Implementation ImplementationOf(const char* name, Precision precision, bool takes_views) {
  const auto make = [=](const T& op, int rank) {
    return takes_views || !HasViews(op) ? Make(op, precision, rank) : std::nullopt;
  };
  return cuda::ImplementStaged<T>(name, make, kPlans);
}

}  // namespace

std::vector<Implementation> ConvKernels(Precision precision, bool is_preferred) {
  return {ImplementationOf<cuda::PackedConv>("cudnn packed conv", precision, is_preferred),
          ImplementationOf<cuda::PackedWeightGrad>("cudnn packed weight gradient", precision,
                                                   is_preferred),
          ImplementationOf<Conv>("cudnn conv", precision, true),
          ImplementationOf<ConvDataGrad>("cudnn data gradient", precision, true),
          ImplementationOf<ConvWeightGrad>("cudnn weight gradient", precision, true)};
}

std::string Version() { return Str(cudnnGetVersion()); }

}  // namespace doppio::cudnn
