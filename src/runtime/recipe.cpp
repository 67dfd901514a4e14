#include "runtime/recipe.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "core/storage.h"
#include "ops/elementwise.h"

namespace doppio {
namespace {

class Hash {
 public:
  // SplitMix64's finaliser.
  void Add(uint64_t word) {
    uint64_t x = value_ + word + 0x9E3779B97F4A7C15;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    value_ = x ^ (x >> 31);
  }
  void Add(const std::vector<int64_t>& words) {
    Add(words.size());
    for (const int64_t word : words) Add(word);
  }
  void AddBytes(std::string_view bytes) { Add(std::hash<std::string_view>()(bytes)); }
  void Add(const Function& f) { AddBytes({reinterpret_cast<const char*>(&f), sizeof(f)}); }
  void Add(const Tensor& tensor) {
    Add(tensor.shape);
    Add(tensor.strides);
    Add(static_cast<uint64_t>(tensor.type));
    Add(tensor.RootOffset());
  }

  uint64_t value() const { return value_ | 1; }

 private:
  uint64_t value_ = 0;
};

// False if the op does not tell them.
bool AddSettings(const Op& op, Hash& hash) {
  const std::vector<int64_t> form = op.Form();
  hash.Add(form);
  if (const auto* map = op.As<Map>()) {
    hash.Add(map->f);
  } else if (const auto* reduce = op.As<Reduce>()) {
    hash.Add(reduce->f);
    hash.Add(reduce->domain);
  } else {
    return op.As<Copy>() != nullptr || !form.empty();
  }
  return true;
}

class RecipeFinder {
 public:
  RecipeFinder(const Plan& plan, const std::vector<bool>& supplied) : engine_(plan.engine()) {
    for (int index = 0; index < std::ssize(plan.bindings()); ++index) {
      const Plan::Binding& binding = plan.bindings()[index];
      if (!binding.reads[static_cast<int>(Stage::kConstants)]) continue;
      Hash hash;
      if (!supplied[index])
        hash.AddBytes({static_cast<const char*>(binding.storage->Read(nullptr)), binding.bytes});
      for (Value tensor : binding.tensors)
        recipes[tensor] = {hash.value(), supplied[index] ? std::vector{index} : std::vector<int>()};
    }
  }

  // Several tasks may each write a part of one tensor, so what it holds already counts as an input.
  void Add(const Task& task) {
    constexpr size_t kMostSources = 64;  // With repeats, which could double at every op.
    Hash hash;
    hash.Add(reinterpret_cast<uintptr_t>(&engine_));
    hash.AddBytes(task.name);
    bool is_named = AddSettings(*task.op, hash);
    std::vector<int> sources;
    std::vector<Value> results;
    for (const Operand& operand : task.op->operands()) {
      Value root = operand.value()->Root();
      hash.Add(*operand.value());
      hash.Add(*root);
      if (operand.access != Access::kRead && std::ranges::count(results, root) == 0)
        results.push_back(root);
      const auto input = recipes.find(root);
      if (input == recipes.end()) continue;
      hash.Add(input->second.hash);
      is_named = is_named && input->second.hash != 0;
      sources.insert(sources.end(), input->second.sources.begin(), input->second.sources.end());
    }
    is_named = is_named && results.size() == 1 && sources.size() <= kMostSources;
    if (!is_named) {
      std::ranges::sort(sources);
      sources.erase(std::unique(sources.begin(), sources.end()), sources.end());
    }
    for (Value result : results) recipes[result] = {is_named ? hash.value() : 0, sources};
  }

  std::unordered_map<Value, Recipe> recipes;

 private:
  const Engine& engine_;
};

}  // namespace

std::vector<Recipe> FindRecipes(const Plan& plan, const std::vector<bool>& supplied) {
  RecipeFinder finder(plan, supplied);
  for (const Task& task : plan.tasks()) {
    if (task.op->stage == Stage::kConstants) finder.Add(task);
  }
  std::vector<Recipe> recipes;
  for (Value constant : plan.memory().constants) recipes.push_back(finder.recipes[constant]);
  return recipes;
}

}  // namespace doppio
