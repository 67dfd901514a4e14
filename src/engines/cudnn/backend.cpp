#include "engines/cudnn/backend.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "engines/cuda/kernels.h"

namespace doppio::cudnn {
namespace {

void Check(cudnnStatus_t status, const char* action) {
  if (status != CUDNN_STATUS_SUCCESS) {
    Fail("cuDNN failed to ", action, ": ", cudnnGetErrorString(status), "; try --engine=cuda");
  }
}

template <class T>
constexpr cudnnBackendAttributeType_t kTypeOf = CUDNN_TYPE_VOID_PTR;
template <>
constexpr auto kTypeOf<int64_t> = CUDNN_TYPE_INT64;
template <>
constexpr auto kTypeOf<float> = CUDNN_TYPE_FLOAT;
template <>
constexpr auto kTypeOf<cudnnHandle_t> = CUDNN_TYPE_HANDLE;
template <>
constexpr auto kTypeOf<cudnnDataType_t> = CUDNN_TYPE_DATA_TYPE;
template <>
constexpr auto kTypeOf<cudnnConvolutionMode_t> = CUDNN_TYPE_CONVOLUTION_MODE;
template <>
constexpr auto kTypeOf<cudnnBackendHeurMode_t> = CUDNN_TYPE_HEUR_MODE;
template <>
constexpr auto kTypeOf<cudnnBackendNumericalNote_t> = CUDNN_TYPE_NUMERICAL_NOTE;
template <>
constexpr auto kTypeOf<cudnnBackendBehaviorNote_t> = CUDNN_TYPE_BEHAVIOR_NOTE;

}  // namespace

class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    Check(cudnnBackendCreateDescriptor(type, &handle_), kDescribe);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { static_cast<void>(cudnnBackendDestroyDescriptor(handle_)); }

  cudnnBackendDescriptor_t handle() const { return handle_; }

  template <class T>
  Descriptor& SetAll(Name name, const std::vector<T>& values) {
    return Set(name, kTypeOf<T>, static_cast<int64_t>(values.size()), values.data());
  }
  template <class T>
  Descriptor& Set(Name name, T value) {
    return Set(name, kTypeOf<T>, 1, &value);
  }
  Descriptor& Link(Name name, const Descriptor& other) {
    return Set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &other.handle_);
  }

  // False if cuDNN does not do what it describes.
  [[nodiscard]] bool TryToFinalize() const {
    return cudnnBackendFinalize(handle_) == CUDNN_STATUS_SUCCESS;
  }
  void Finalize() const { Check(cudnnBackendFinalize(handle_), kDescribe); }

  template <class T>
  std::vector<T> Get(Name name, int64_t most = 1) const {
    std::vector<T> values(most);
    values.resize(Get(name, kTypeOf<T>, most, values.data()));
    return values;
  }
  // Fills descriptors that exist, and returns how many.
  int64_t Get(Name name, cudnnBackendAttributeType_t type, int64_t most, void* values) const {
    int64_t count = 0;
    Check(cudnnBackendGetAttribute(handle_, name, type, most, &count, values), kDescribe);
    return std::min(count, most);
  }

 private:
  static constexpr const char* kDescribe = "describe a convolution";

  Descriptor& Set(Name name, cudnnBackendAttributeType_t type, int64_t count, const void* values) {
    Check(cudnnBackendSetAttribute(handle_, name, type, count, values), kDescribe);
    return *this;
  }

  cudnnBackendDescriptor_t handle_ = nullptr;
};

namespace {

using Parts = std::vector<std::shared_ptr<Descriptor>>;

enum TensorId : int64_t { kXId = 1, kWId, kYId };

Descriptor& Add(Parts& parts, cudnnBackendDescriptorType_t type) {
  return *parts.emplace_back(std::make_shared<Descriptor>(type));
}

// What is known of one convolution: the configurations left to try, and the plans so far.
struct Search {
  Parts graph, configurations;
  std::vector<std::shared_ptr<const ConvPlan>> plans;
};

struct GpuState {
  cudnnHandle_t handle = nullptr;
  std::map<std::string, Search> searches;
};

GpuState& State() {
  static std::mutex mutex;
  static auto& states = *new std::map<const cuda::Gpu*, GpuState>;
  const std::lock_guard lock(mutex);
  GpuState& state = states[&cuda::Gpu::Current()];
  if (state.handle == nullptr) Check(cudnnCreate(&state.handle), "start");
  return state;
}

Descriptor& AddTensor(Parts& parts, TensorId id, const Convolution::Array& array, DType type) {
  const cudnnDataType_t narrow = type == DType::kHalf ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
  return Add(parts, CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, int64_t{id})
      .Set(CUDNN_ATTR_TENSOR_DATA_TYPE, type == DType::kFloat ? CUDNN_DATA_FLOAT : narrow)
      .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, int64_t{cuda::kVectorBytes})
      .SetAll(CUDNN_ATTR_TENSOR_DIMENSIONS, array.shape)
      .SetAll(CUDNN_ATTR_TENSOR_STRIDES,
              DenseStrides(array.shape.With(1, array.pitch), Layout::kChannelsLast));
}

struct OperationNames {
  cudnnBackendDescriptorType_t type;
  Descriptor::Name x, w, y, convolution, alpha, beta;
};

// In the order of Unknown.
constexpr OperationNames kOperations[] = {
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA}};

// Leaves the graph as the last part, or returns false.
bool DescribeGraph(const Convolution& c, Parts& parts) {
  const Descriptor& x = AddTensor(parts, kXId, c.x, c.type);
  const Descriptor& w = AddTensor(parts, kWId, c.w, c.type);
  const Descriptor& y = AddTensor(parts, kYId, c.y, c.type);
  const Descriptor& window = Add(parts, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
                                 .Set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_DATA_FLOAT)
                                 .Set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)
                                 .Set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, int64_t{c.stride.rank()})
                                 .SetAll(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, c.stride)
                                 .SetAll(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, c.pad_before)
                                 .SetAll(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, c.pad_after)
                                 .SetAll(CUDNN_ATTR_CONVOLUTION_DILATIONS, c.dilation);
  if (!std::ranges::all_of(parts, &Descriptor::TryToFinalize)) return false;
  const OperationNames& names = kOperations[static_cast<int>(c.unknown)];
  const Descriptor& operation = Add(parts, names.type)
                                    .Link(names.x, x)
                                    .Link(names.w, w)
                                    .Link(names.y, y)
                                    .Link(names.convolution, window)
                                    .Set(names.alpha, 1.0F)
                                    .Set(names.beta, 0.0F);
  return operation.TryToFinalize() && Add(parts, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
                                          .Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, State().handle)
                                          .Link(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation)
                                          .TryToFinalize();
}

void AddConfigurations(Search& search, cudnnBackendHeurMode_t mode) {
  constexpr int kMost = 32;
  Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristics.Link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, *search.graph.back())
      .Set(CUDNN_ATTR_ENGINEHEUR_MODE, mode);
  if (!heuristics.TryToFinalize()) return;
  Parts found;
  std::vector<cudnnBackendDescriptor_t> handles(kMost);
  for (auto& handle : handles) handle = Add(found, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).handle();
  found.resize(heuristics.Get(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, kMost,
                              handles.data()));
  search.configurations.insert(search.configurations.end(), found.begin(), found.end());
}

// Engines that compile as they go take too long to be worth trying.
bool IsUsable(const Descriptor& configuration, bool exact) {
  const Descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  cudnnBackendDescriptor_t handle = engine.handle();
  configuration.Get(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &handle);
  const auto is_barred = [&](cudnnBackendNumericalNote_t note) {
    return note != CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP &&
           (exact || note != CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
  };
  const auto notes = engine.Get<cudnnBackendNumericalNote_t>(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                                             CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  const auto behaviours = engine.Get<cudnnBackendBehaviorNote_t>(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                                                                 CUDNN_BEHAVIOR_NOTE_TYPE_COUNT);
  return std::ranges::none_of(notes, is_barred) &&
         std::ranges::count(behaviours, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) == 0;
}

void TryNextConfiguration(Search& search, bool exact) {
  constexpr int64_t kMostWorkspace = 256 << 20;
  Parts parts = search.graph;
  const Descriptor& configuration = *parts.emplace_back(search.configurations.front());
  search.configurations.erase(search.configurations.begin());
  if (!IsUsable(configuration, exact)) return;
  const Descriptor& plan = Add(parts, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
                               .Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, State().handle)
                               .Link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration);
  if (!plan.TryToFinalize()) return;
  const int64_t workspace = plan.Get<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE).at(0);
  if (workspace <= kMostWorkspace)
    search.plans.push_back(std::make_shared<ConvPlan>(std::move(parts), workspace));
}

}  // namespace

std::shared_ptr<const ConvPlan> ConvPlan::Find(const Convolution& c, int rank) {
  constexpr size_t kMostSearches = 1024;  // Shapes may change at every pass.
  std::map<std::string, Search>& searches = State().searches;
  if (searches.size() > kMostSearches) searches.clear();
  const auto [found, is_new] = searches.try_emplace(
      Str(static_cast<int>(c.unknown), static_cast<int>(c.type), c.exact, c.x.shape, c.x.pitch,
          c.w.shape, c.y.shape, c.y.pitch, c.stride, c.pad_before, c.dilation));
  Search& search = found->second;
  if (is_new && DescribeGraph(c, search.graph)) {
    AddConfigurations(search, CUDNN_HEUR_MODE_A);
    AddConfigurations(search, CUDNN_HEUR_MODE_FALLBACK);
  }
  while (std::ssize(search.plans) <= rank && !search.configurations.empty())
    TryNextConfiguration(search, c.exact);
  return rank < std::ssize(search.plans) ? search.plans[rank] : nullptr;
}

ConvPlan::ConvPlan(Parts parts, size_t workspace_bytes)
    : parts_(std::move(parts)), workspace_bytes_(RoundUp(workspace_bytes, Buffer::kAlignment)) {}

void ConvPlan::Run(const KernelContext& context, void* x, void* w, void* y) const {
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.SetAll<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, {kXId, kWId, kYId})
      .SetAll<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, {x, w, y})
      .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, context.scratch)
      .Finalize();
  cudnnHandle_t handle = State().handle;
  Check(cudnnSetStream(handle, cuda::LibraryStream(context)), "select a stream");
  Check(cudnnBackendExecute(handle, parts_.back()->handle(), pack.handle()), "run a convolution");
}

}  // namespace doppio::cudnn
