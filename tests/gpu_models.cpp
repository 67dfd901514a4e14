#include "gpu_models.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>

#include "core/device.h"
#include "core/error.h"
#include "core/uploader.h"
#include "engines/plain/blas.h"
#include "engines/registry.h"
#include "engines/views.h"
#include "ops/conv.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"

namespace doppio {
namespace {

Precision PrecisionNamed(const std::string& name) {
  const std::map<std::string, Precision> precisions{{"fp32", Precision::kFp32},
                                                    {"tf32", Precision::kTf32},
                                                    {"bf16", Precision::kBf16},
                                                    {"fp16", Precision::kFp16},
                                                    {"int8", Precision::kInt8}};
  return precisions.at(name);
}

class NoUploader : public Uploader {
 public:
  std::pmr::memory_resource* memory() override { return std::pmr::new_delete_resource(); }
  void StartUpload(std::span<const std::span<const std::byte>> /*arrays*/) override {}
  void WaitForUpload() override {}
  void CopyTo(std::span<void* const> /*addresses*/) override {}
};

// Its addresses are distinct, and are never used.
class NoMemory : public Device {
 public:
  void* Allocate(size_t bytes) override {
    const uintptr_t address = next_;
    next_ += (bytes / kAlignment + 1) * kAlignment;
    return std::bit_cast<void*>(address);
  }
  void Free(void* /*memory*/) noexcept override {}
  void Fill(void* /*memory*/, uint8_t /*byte*/, size_t /*bytes*/) override {}
  void Copy(void* /*to*/, const void* /*from*/, size_t /*bytes*/) override {}
  void Upload(void* /*to*/, const void* /*from*/, size_t /*bytes*/) override {}
  void Download(void* to, const void* /*from*/, size_t bytes) override {
    std::memset(to, 0, bytes);
  }
  std::shared_ptr<Uploader> NewUploader() override { return std::make_shared<NoUploader>(); }

 private:
  static constexpr uintptr_t kAlignment = 256;
  uintptr_t next_ = kAlignment;
};

class IdleEngine : public Engine {
 public:
  explicit IdleEngine(std::unique_ptr<Engine> planner)
      : Engine(WithNoMemory(planner->traits()), planner->implementations()),
        planner_(std::move(planner)) {}

  void Rewrite(Graph& graph, Moment moment, bool eager) override {
    planner_->Rewrite(graph, moment, eager);
  }
  void Differentiate(const Op& op, Gradients& gradients) const override {
    planner_->Differentiate(op, gradients);
  }
  std::unique_ptr<Program> Compile(std::vector<Task> /*tasks*/) override {
    return Engine::Compile({});
  }

 private:
  static Traits WithNoMemory(Traits traits) {
    static auto* const memory = new NoMemory;
    traits.device = memory;
    return traits;
  }

  std::unique_ptr<Engine> planner_;
};

// A binary floating-point format with a sign bit.
struct Format {
  int exponent_bits, fraction_bits;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint32_t infinity() const { return ((1U << exponent_bits) - 1) << fraction_bits; }
  uint32_t sign() const { return 1U << (exponent_bits + fraction_bits); }

  // To the nearest, and to even at a tie.
  uint32_t Encode(float value) const {
    if (std::isnan(value)) return infinity() + 1;
    const float size = std::abs(value);
    uint32_t bits = infinity();
    if (std::isfinite(size)) {
      const int exponent = std::max(std::ilogb(size), 1 - bias());
      const auto steps =
          static_cast<uint32_t>(std::rint(std::ldexp(size, fraction_bits - exponent)));
      bits = std::min(bits, ((exponent + bias() - 1) << fraction_bits) + steps);
    }
    return std::signbit(value) ? bits | sign() : bits;
  }

  float Decode(uint32_t bits) const {
    const uint32_t size = bits & (sign() - 1);
    const int exponent = std::max(static_cast<int>(size >> fraction_bits), 1);
    const auto steps = static_cast<float>(size - ((exponent - 1) << fraction_bits));
    float value = std::ldexp(steps, exponent - bias() - fraction_bits);
    if (size >= infinity()) value = size == infinity() ? INFINITY : NAN;
    return (bits & sign()) != 0 ? -value : value;
  }
};
constexpr Format kTf32{8, 10}, kBfloat16{8, 7}, kHalf{5, 10};

// While it lives, a tensor is a copy in floats, rounded to `format`.
class FloatCopy {
 public:
  FloatCopy(Value tensor, Format format, bool written)
      : tensor_(tensor),
        format_(format),
        written_(written),
        type_(tensor->type),
        data_(tensor->data),
        floats_(tensor->ExtentBytes() / SizeOf(type_)) {
    for (size_t i = 0; i < floats_.size(); ++i) {
      floats_[i] = format.Decode(type_ == DType::kFloat ? format.Encode(tensor->As()[i])
                                                        : tensor->As<uint16_t>()[i]);
    }
    tensor->type = DType::kFloat;
    tensor->data = floats_.data();
  }
  FloatCopy(const FloatCopy&) = delete;
  FloatCopy& operator=(const FloatCopy&) = delete;
  ~FloatCopy() {
    tensor_->type = type_;
    tensor_->data = data_;
    if (!written_) return;
    for (size_t i = 0; i < floats_.size(); ++i)
      tensor_->As<uint16_t>()[i] = static_cast<uint16_t>(format_.Encode(floats_[i]));
  }

 private:
  Value tensor_;
  Format format_;
  bool written_;
  DType type_;
  void* data_;
  std::vector<float> floats_;
};

// A GPU multiplies these by float weights, with no tensor cores.
bool IsDepthwise(int groups, Value w) {
  return groups > 1 && w->shape[0] == groups && w->shape[1] == 1;
}

// The two operands that tensor cores would multiply.
std::array<Value, 2> FactorsOf(const Op& op) {
  if (const auto* p = op.As<MatMul>()) return {p->a, p->b};
  if (const auto* p = op.As<Conv>(); p != nullptr && !IsDepthwise(p->groups, p->w))
    return {p->x, p->w};
  if (const auto* p = op.As<ConvDataGrad>(); p != nullptr && !IsDepthwise(p->groups, p->w))
    return {p->dy, p->w};
  if (const auto* p = op.As<ConvWeightGrad>(); p != nullptr && !IsDepthwise(p->groups, p->dw))
    return {p->x, p->dy};
  return {};
}

void RunRounded(const Op& op, const Kernel& kernel, const KernelContext& context, bool tf32) {
  std::map<Value, FloatCopy> copies;
  for (const Operand& operand : op.operands()) {
    Value tensor = operand.value();
    if (tensor->type != DType::kHalf && tensor->type != DType::kBfloat16) continue;
    copies.try_emplace(tensor, tensor, tensor->type == DType::kHalf ? kHalf : kBfloat16,
                       operand.access != Access::kRead);
  }
  for (Value factor : FactorsOf(op)) {
    if (tf32 && factor != nullptr) copies.try_emplace(factor, factor, kTf32, false);
  }
  kernel.run(context);
}

// The convolution's kernel as two steps: it stores its bare result, and then finishes that.
template <class T>
std::optional<Kernel> RoundingTwice(const Implementation& implementation, T conv, Value y) {
  const Epilogue epilogue = std::exchange(conv.epilogue, {});
  const auto bare = std::make_shared<OpOf<T>>(conv);
  std::optional<Kernel> kernel = implementation.make(*bare, 0);
  if (!kernel) return std::nullopt;
  const Format format = y->type == DType::kHalf ? kHalf : kBfloat16;
  kernel->run = [=, bare = bare, run = kernel->run](const KernelContext& context) {
    run(context);
    const ImageView result(y);
    const EpilogueView finish(epilogue);
    for (int i = 0; i < result.count(); ++i) {
      const Position at = result.At(i);
      result.Set(at, finish.Apply(format.Decode(format.Encode(result.Get(at))), at));
    }
  };
  return kernel;
}

class RoundingBlas : public Engine {
 public:
  RoundingBlas(const std::string& name, Precision precision, const std::set<int>& cudnn_layers)
      : Engine({.name = name,
                .device_name = "CPU",
                .precision = precision,
                .narrow = NarrowType(precision)},
               Rounding(precision == Precision::kTf32, cudnn_layers)) {}

  // Takes back the layout pass's 16-bit copies of depthwise weights.
  void Rewrite(Graph& graph, Moment moment, bool /*eager*/) override {
    if (moment != Moment::kAfterLayout) return;
    const auto keep_float_weights = [&](Op& op, auto conv) {
      const auto* copy = ProducerAs<Copy>(conv.w);
      if (copy == nullptr || !IsDepthwise(conv.groups, conv.w)) return;
      conv.w = copy->x;
      graph.Replace(op, conv);
    };
    graph.ForEach<Conv>(keep_float_weights);
    graph.ForEach<ConvDataGrad>(keep_float_weights);
  }

 private:
  static std::vector<Implementation> Rounding(bool tf32, const std::set<int>& cudnn_layers) {
    std::vector<Implementation> all = BlasImplementations();
    for (Implementation& one : all) {
      one.make = [=, plain = one](const Op& op, int variant) -> std::optional<Kernel> {
        std::optional<Kernel> exact = plain.make(op, variant);
        const auto is_cudnns = [&](int layer) { return cudnn_layers.contains(layer); };
        if (op.stage == Stage::kForward && std::ranges::any_of(op.layers, is_cudnns)) {
          if (const auto* p = op.As<Conv>(); p != nullptr && SizeOf(p->y->type) == 2)
            exact = RoundingTwice(plain, *p, p->y);
          if (const auto* p = op.As<ConvDataGrad>(); p != nullptr && SizeOf(p->dx->type) == 2)
            exact = RoundingTwice(plain, *p, p->dx);
        }
        if (!exact) return std::nullopt;
        const auto run = [&op, tf32, kernel = *exact](const KernelContext& context) {
          RunRounded(op, kernel, context, tf32);
        };
        return Kernel{run, exact->scratch_bytes};
      };
    }
    return all;
  }
};

}  // namespace

const std::vector<std::string>& GpuArchitectures() {
  static const std::vector<std::string> names{"sm_75", "sm_80", "sm_86",  "sm_87",
                                              "sm_89", "sm_90", "sm_100", "sm_120"};
  return names;
}

std::string PlanningEngine(const std::string& engine, const std::string& architecture,
                           const std::string& precision) {
  std::string name = Str("plans of ", engine, " for ", architecture, " in ", precision);
  AddEngine(name, std::make_unique<IdleEngine>(
                      Gpus().NewPlanner(engine, architecture, PrecisionNamed(precision))));
  return name;
}

std::string RoundingEngine(const std::string& precision, const std::set<int>& cudnn_layers) {
  std::string name = "blas rounded to " + precision;
  for (const int layer : cudnn_layers) name += Str(", twice in layer ", layer);
  AddEngine(name, std::make_unique<RoundingBlas>(name, PrecisionNamed(precision), cudnn_layers));
  return name;
}

}  // namespace doppio
