#include "engines/cuda/runtime/tuner.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>

#include "core/error.h"
#include "engines/cuda/kernels.h"
#include "engines/cuda/runtime/graph.h"
#include "ops/conv.h"
#include "ops/matmul.h"

namespace doppio::cuda {
namespace {

uint64_t Hash(const std::string& text) { return std::hash<std::string>()(text); }

std::filesystem::path CacheFolder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
    return std::filesystem::path(value != nullptr ? value : "");
  };
  if (const auto cache = variable("XDG_CACHE_HOME"); !cache.empty()) return cache / "doppio";
  const auto home = variable("HOME");
  return home.empty() ? home : home / ".cache" / "doppio";
}

// What the operands do not say of an op, if it is of a tuned kind.
template <class... Convolutions>
std::string SettingsOf(const Op& op) {
  if (const auto* product = op.As<MatMul>()) return Str(product->transpose_a, product->transpose_b);
  std::string text;
  const auto describe = [&](const auto* conv) {
    for (int i = 0; conv != nullptr && i < conv->window.rank; ++i) {
      const auto [kernel, stride, pad, dilation] = conv->window.axis[i];
      text += Str(Shape{kernel, stride, pad, dilation, conv->groups});
      if constexpr (requires { conv->epilogue; }) text += conv->epilogue.empty() ? "" : "+";
      if constexpr (requires { conv->pool; })
        text += Str(conv->pool ? conv->pool->window.taps() : 0);
    }
  };
  (describe(op.As<Convolutions>()), ...);
  return text;
}

std::optional<uint64_t> KeyOf(const Op& op) {
  std::string text =
      SettingsOf<PackedConv, PackedWeightGrad, Conv, ConvDataGrad, ConvWeightGrad>(op);
  if (text.empty()) return std::nullopt;
  for (const Operand& operand : op.operands()) {
    const Tensor& tensor = *operand.value();
    text += Str(tensor.shape, tensor.strides, SizeOf(tensor.type), tensor.RootOffset() % 8 == 0);
  }
  return Hash(op.kind() + text);
}

// Gives an op's tensors memory with noise in it, for as long as it lives.
class Bench {
 public:
  explicit Bench(const Op& op) : op_(op), gpu_(Gpu::Current()) {
    const auto place = [&](void* start) {
      BumpAllocator allocator(start);
      for (const Operand& operand : op.operands()) {
        Tensor& tensor = *operand.value();
        const size_t skew = tensor.RootOffset() * SizeOf(tensor.type) % Buffer::kAlignment;
        std::byte* memory =
            allocator.Take<std::byte>(static_cast<int64_t>(skew + tensor.ExtentBytes()));
        if (memory == nullptr) continue;
        tensor.data = memory + skew;
        FillWithNoise({nullptr, gpu_.stream()}, &tensor);
      }
      return allocator.bytes();
    };
    operands_ = Buffer(place(nullptr), &gpu_);
    place(operands_.data());
  }
  Bench(const Bench&) = delete;
  Bench& operator=(const Bench&) = delete;
  ~Bench() {
    for (const Operand& operand : op_.operands()) operand.value()->data = nullptr;
  }

  // One that is clearly slower than `best` gets only a rough time.
  double Milliseconds(const Kernel& kernel, double best) {
    constexpr double kClearly = 1.3, kLaunch = 0.01, kEnough = 0.3;
    if (kernel.scratch_bytes > scratch_.bytes()) {
      scratch_ = {};
      scratch_ = Buffer(kernel.scratch_bytes, &gpu_);
    }
    kernel.run({scratch_.data(), gpu_.stream()});
    const double rough = Average(kernel, 1);
    if (rough > kClearly * best + kLaunch) return rough;
    return Average(kernel, std::clamp(static_cast<int>(kEnough / rough), 2, 10));
  }

 private:
  double Average(const Kernel& kernel, int runs) {
    DelayStream(gpu_.stream(), runs + 1);
    const Event start = RecordEvent(gpu_.stream());
    for (int run = 0; run < runs; ++run) kernel.run({scratch_.data(), gpu_.stream()});
    return cuda::Milliseconds(start, RecordEvent(gpu_.stream())) / runs;
  }

  const Op& op_;
  Gpu& gpu_;
  Buffer operands_, scratch_;
};

}  // namespace

Tuner::Tuner(std::vector<Implementation> candidates, const std::string& setting)
    : candidates_(std::move(candidates)), file_(CacheFolder()) {
  if (file_.empty()) return;
  std::string all = setting;
  for (const Implementation& candidate : candidates_)
    all += Str(candidate.name, candidate.variants);
  file_ /= Str("gpu-", std::hex, Hash(all), ".txt");
  ReadNewChoices();
}

// Damage can only cost time: whatever a line names is a kernel that accepts or declines the op.
void Tuner::ReadNewChoices() {
  std::ifstream lines(file_, std::ios::binary);
  lines.seekg(bytes_read_);
  for (std::string line; std::getline(lines, line) && !lines.eof(); bytes_read_ = lines.tellg()) {
    uint64_t key = 0;
    Choice choice{};
    std::istringstream(line) >> key >> choice.candidate >> choice.variant;
    const bool exists = choice.candidate < candidates_.size() && choice.variant >= 0 &&
                        choice.variant < candidates_[choice.candidate].variants;
    if (exists) choices_[key] = choice;
  }
}

std::optional<Task> Tuner::Select(const Op& op, bool may_time) {
  const std::optional<uint64_t> key = KeyOf(op);
  if (!key) return std::nullopt;
  const auto make = [&]() -> std::optional<Task> {
    const auto found = choices_.find(*key);
    if (found == choices_.end()) return std::nullopt;
    const Implementation& candidate = candidates_[found->second.candidate];
    std::optional<Kernel> kernel = candidate.make(op, found->second.variant);
    if (!kernel) return std::nullopt;
    return Task{&op, candidate.name, std::move(*kernel)};
  };
  if (may_time && !choices_.contains(*key)) ReadNewChoices();  // Another run may have timed it.
  std::optional<Task> known = make();
  if (known || !may_time) return known;
  if (const std::optional<Choice> fastest = Time(op)) Remember(*key, *fastest);
  return make();
}

std::optional<Tuner::Choice> Tuner::Time(const Op& op) const {
  // In milliseconds. No library beats this, and asking one takes long.
  constexpr double kUnbeatable = 0.005;
  // What a library's call adds by cutting the CUDA graph in two (see schedule.h), on an H100.
  constexpr double kGraphCut = 0.005;
  // A short burst flatters kernels that draw more power, so a rival must clearly beat the guess.
  constexpr double kGuessCounts = 0.98;
  std::optional<Bench> bench;
  std::optional<Choice> fastest;
  double best = std::numeric_limits<double>::infinity();
  const auto offer = [&](Choice choice) {
    const std::optional<Kernel> kernel = candidates_[choice.candidate].make(op, choice.variant);
    if (!kernel) return;
    if (!bench) bench.emplace(op);
    const int64_t calls = LibraryCalls();
    double time = bench->Milliseconds(*kernel, best);
    if (LibraryCalls() > calls) time += kGraphCut;
    if (time >= best) return;
    best = fastest ? time : kGuessCounts * time;
    fastest = choice;
  };
  size_t guesser = 0;
  while (!fastest && guesser < candidates_.size()) offer({guesser++, 0});
  for (size_t index = 0; index < candidates_.size(); ++index) {
    if (best < kUnbeatable && !candidates_[index].name.starts_with("cuda ")) continue;
    for (int variant = index < guesser ? 1 : 0; variant < candidates_[index].variants; ++variant)
      offer({index, variant});
  }
  return fastest;
}

// Each line is appended in one write, so runs may share the file. One that cannot be written only
// means tuning again.
void Tuner::Remember(uint64_t key, Choice choice) {
  choices_[key] = choice;
  if (file_.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(file_.parent_path(), ignored);
  std::ofstream(file_, std::ios::app) << Str(key, " ", choice.candidate, " ", choice.variant, "\n");
}

}  // namespace doppio::cuda
