// Folded, packed and narrow weights. They belong to the weights' storage and version, and every
// plan of every net that needs the same form of the same weights uses one copy.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/storage.h"
#include "runtime/recipe.h"

namespace doppio {

struct SharedConstant;

// Those that one plan needs. A constant lives as long as some plan needs it, but weights keep only
// the two forms that were used last on each device.
class Constants {
 public:
  // The start of each of MemoryPlan::constants. While one is held, it is neither freed nor changed.
  using Memory = std::vector<std::shared_ptr<std::byte* const>>;
  // Fills the constants that are marked.
  using Compute = std::function<void(const Memory& memory, const std::vector<bool>& stale)>;

  Constants(const Plan& plan, const std::vector<bool>& supplied);
  ~Constants();
  Constants(Constants&&) = default;

  // Brings them up to date with the storages of the plan's bindings. Without `compute`, it returns
  // false instead.
  bool Acquire(const std::vector<Storage*>& storages, const Compute& compute, Memory& memory);

  // Of those that no other plan can share.
  size_t private_bytes() const;

 private:
  struct Entry {
    Recipe recipe;
    size_t bytes;
    std::shared_ptr<SharedConstant> shared;
    uint64_t version = 0;  // The latest of its sources.
  };

  void Find(Entry& entry, const std::vector<Storage*>& storages) const;
  void Allocate(const std::vector<bool>& stale);

  Device* device_;
  std::vector<Entry> entries_;
};

}  // namespace doppio
