// Finds the fastest kernel for an op by timing them, and remembers it on disk.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "ops/engine.h"

namespace doppio::cuda {

class Tuner {
 public:
  // `setting` is everything besides the op that decides a kernel's time, such as the GPU and the
  // libraries' versions. Each setting has a file of its own. All calls need a Gpu::Lock.
  Tuner(std::vector<Implementation> candidates, const std::string& setting);

  // Nothing if the op is not of a tuned kind, or is new and may not be timed.
  std::optional<Task> Select(const Op& op, bool may_time);

 private:
  struct Choice {
    size_t candidate;
    int variant;
  };

  void ReadNewChoices();
  std::optional<Choice> Time(const Op& op) const;
  void Remember(uint64_t key, Choice choice);

  std::vector<Implementation> candidates_;
  std::filesystem::path file_;  // Lines of "key candidate variant". Empty if there is no home.
  std::streamoff bytes_read_ = 0;
  std::unordered_map<uint64_t, Choice> choices_;
};

}  // namespace doppio::cuda
