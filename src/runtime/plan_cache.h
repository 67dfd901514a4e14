// The plans of one net, for the shapes and kinds of pass that may come again.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <vector>

namespace doppio {

// An Entry has bytes(). Those that were used longest ago go first.
template <class Entry>
class PlanCache {
 public:
  using Key = std::vector<int64_t>;

  // Null if there is none.
  std::shared_ptr<Entry> Find(const Key& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->second;
  }

  // Whatever their size, it keeps the few plans that one loop of passes may need.
  void Add(Key key, std::shared_ptr<Entry> entry) {
    constexpr size_t kMostBytes = 16 << 20, kLeastEntries = 4;
    bytes_ += entry->bytes();
    const auto place = index_.try_emplace(std::move(key)).first;
    place->second = entries_.emplace(entries_.begin(), &place->first, std::move(entry));
    for (; bytes_ > kMostBytes && entries_.size() > kLeastEntries; entries_.pop_back()) {
      bytes_ -= entries_.back().second->bytes();
      index_.erase(index_.find(*entries_.back().first));
    }
  }

 private:
  using Entries = std::list<std::pair<const Key*, std::shared_ptr<Entry>>>;

  Entries entries_;  // The latest first.
  std::map<Key, typename Entries::iterator> index_;
  size_t bytes_ = 0;
};

}  // namespace doppio
