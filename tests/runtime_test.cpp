// Storages, snapshots, and the constants that plans share.
#include <cstring>
#include <set>

#include "nets.h"
#include "ops/build.h"
#include "runtime/constants.h"
#include "runtime/context.h"
#include "runtime/plan_cache.h"

namespace doppio {
namespace {

using testing::ElementsAre;

// Host memory, with the record of what is allocated.
class FakeGpu : public Device {
 public:
  void* Allocate(size_t bytes) override { return *blocks.insert(new std::byte[bytes]).first; }
  void Free(void* memory) noexcept override {
    blocks.erase(static_cast<std::byte*>(memory));
    delete[] static_cast<std::byte*>(memory);
  }
  void Fill(void* memory, uint8_t byte, size_t bytes) override { std::memset(memory, byte, bytes); }
  void Copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void Upload(void* to, const void* from, size_t bytes) override { Copy(to, from, bytes); }
  void Download(void* to, const void* from, size_t bytes) override { Copy(to, from, bytes); }
  std::shared_ptr<Uploader> NewUploader() override { return nullptr; }

  std::set<std::byte*> blocks;
};

float& At(const void* memory) { return *static_cast<float*>(const_cast<void*>(memory)); }

TEST(Storage, KeepsItsCopyOnOneGpuWhileAnotherUsesIt) {
  FakeGpu first, second;
  Storage storage(sizeof(float));
  void* on_first = storage.Overwrite(&first);
  At(on_first) = 3;
  EXPECT_EQ(At(storage.Read(&second)), 3);
  At(storage.Modify(&second)) += 1;
  EXPECT_THAT(first.blocks, ElementsAre(on_first));
  EXPECT_EQ(storage.Read(&first), on_first);
  EXPECT_EQ(At(on_first), 4);
}

TEST(Storage, CountsALiveLeaseOnAGpuAsWritten) {
  FakeGpu gpu;
  const auto storage = std::make_shared<Storage>(sizeof(float));
  std::shared_ptr<void> tensor = storage->Lease(&gpu);
  const Snapshot before(storage, &gpu);
  const uint64_t version = storage->version();
  At(tensor.get()) = 1;
  EXPECT_GT(storage->version(), version);
  EXPECT_EQ(At(before.contents().Read(nullptr)), 0);

  EXPECT_EQ(At(storage->Lease(nullptr).get()), 1);  // Only looking does not undo the next write.
  At(tensor.get()) = 2;
  EXPECT_EQ(At(storage->Read(&gpu)), 2);
  At(storage->Lease(nullptr).get()) = 3;
  EXPECT_EQ(At(storage->Read(&gpu)), 3);

  tensor.reset();
  const uint64_t last = storage->version();
  EXPECT_EQ(storage->version(), last);
}

TEST(Snapshot, TellsAWriteFromALook) {
  const auto storage = std::make_shared<Storage>(sizeof(float));
  void* pointer = storage->Expose();
  const Snapshot snapshot(storage, nullptr);
  storage->Modify(nullptr);
  EXPECT_TRUE(snapshot.Matches(*storage));
  At(pointer) = 5;
  EXPECT_FALSE(snapshot.Matches(*storage));
  EXPECT_EQ(At(snapshot.contents().Read(nullptr)), 0);
}

// The constants of a plan that adds `scale` * weights to an input of `items` rows.
class ScaledWeights {
 public:
  ScaledWeights(float scale, int items) {
    auto graph = std::make_unique<Graph>();
    Value weights = graph->Bind(placeholder_, {1, 4});
    weights->constant = true;
    Value scaled = Apply(*graph, fn::Affine{scale, 0}, {weights});
    Export(*graph, Plus(*graph, graph->Bind(std::make_shared<Storage>(), {items, 4}), scaled),
           std::make_shared<Storage>());
    const Plan plan(std::move(graph), nullptr, CurrentEngine(), {});
    std::vector<bool> supplied(plan.bindings().size(), true);
    bindings_ = supplied.size();
    constants_.emplace(plan, supplied);
  }

  // Whether it had to compute them.
  bool Acquire(Storage& weights) {
    bool computed = false;
    memory.clear();
    constants_->Acquire(
        std::vector<Storage*>(bindings_, &weights),
        [&](const auto& /*memory*/, const auto& /*stale*/) { computed = true; }, memory);
    return computed;
  }

  Constants::Memory memory;

 private:
  std::shared_ptr<Storage> placeholder_ = std::make_shared<Storage>();
  size_t bindings_;
  std::optional<Constants> constants_;
};

TEST(Constants, AreSharedByPlansWithTheSameFormOfTheSameWeights) {
  Storage weights(16), others(16);
  ScaledWeights one(2, 1), many(2, 9), unlike(3, 1);
  EXPECT_TRUE(one.Acquire(weights));
  EXPECT_FALSE(many.Acquire(weights));
  EXPECT_EQ(*many.memory.at(0), *one.memory.at(0));
  EXPECT_TRUE(unlike.Acquire(weights));
  EXPECT_TRUE(many.Acquire(others));
  EXPECT_FALSE(one.Acquire(weights));
}

TEST(Constants, AreComputedAgainElsewhereWhileAPassReadsThem) {
  Storage weights(16);
  ScaledWeights running(2, 1), next(2, 9);
  running.Acquire(weights);
  weights.Modify(nullptr);
  EXPECT_TRUE(next.Acquire(weights));
  const std::byte* address = *next.memory.at(0);
  EXPECT_NE(address, *running.memory.at(0));
  weights.Modify(nullptr);
  EXPECT_TRUE(next.Acquire(weights));
  EXPECT_EQ(*next.memory.at(0), address);
}

TEST(Constants, OfOneLayerHaveTheTwoFormsThatWereUsedLast) {
  Storage weights(16);
  ScaledWeights first(2, 1), second(3, 1), third(4, 1);
  for (ScaledWeights* form : {&first, &second, &third}) EXPECT_TRUE(form->Acquire(weights));
  EXPECT_FALSE(second.Acquire(weights));
  EXPECT_FALSE(third.Acquire(weights));
  EXPECT_TRUE(first.Acquire(weights));
}

TEST(PlanCache, IsBoundedByBytes) {
  struct Entry {
    size_t size;
    size_t bytes() const { return size; }
    static size_t layers() { return 2; }
  };
  for (const auto& [bytes, kept] : {std::pair(1 << 10, 100), {1 << 20, 16}, {1 << 30, 15}}) {
    PlanCache<Entry> cache(6);  // Five passes over six layers take 15 plans.
    for (int key = 0; key < 100; ++key)
      cache.Add({key}, std::make_shared<Entry>(Entry{size_t(bytes)}));
    EXPECT_NE(cache.Find({100 - kept}), nullptr);
    EXPECT_EQ(cache.Find({99 - kept}), nullptr);
  }
}

TEST(Context, ChangesActOnANetThatExists) {
  int kernels = 0;
  const UseEngine engine("cpu", "fp32", {.on_select = [&](const Task& /*task*/) { ++kernels; }});
  const auto net = MakeNet(InputText("x", {2}) + LayerText("TanH", "x", "y"));
  const auto replans = [&] {
    kernels = 0;
    net->Forward();
    return kernels > 0;
  };
  EXPECT_TRUE(replans());
  EXPECT_FALSE(replans());
  const int threads = Context::Current().threads;
  caffe::Caffe::set_threads(threads + 1);
  EXPECT_TRUE(replans());
  caffe::Caffe::set_threads(threads);
  caffe::Caffe::set_deterministic(true);
  EXPECT_TRUE(replans());
}

}  // namespace
}  // namespace doppio
