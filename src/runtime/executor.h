// Gives a plan its memory, and runs it.
#pragma once

#include <map>

#include "runtime/constants.h"

namespace doppio {

// A plan's graph is bound to placeholders. Each run is given the storages that they stand for, in
// the same order, and an arena for all other tensors, which it grows as needed.
class Executor {
 public:
  using Storages = std::vector<Storage*>;

  struct TimedTask {
    const Task* task;
    double milliseconds;
  };

  Executor(Plan plan, const Storages& placeholders);

  const Plan& plan() const { return *plan_; }
  // What it keeps between runs, apart from the constants that it shares.
  size_t bytes() const { return bytes_; }

  // Whether Tune() may make it faster. Tuning waits for a first run, which might be the only one.
  bool CanBeTuned() const { return has_run_ && plan_->CanBeTuned(); }
  void Tune();

  // Runs the forward stage, and with `last` as kBackward that stage too.
  void Run(const Storages& storages, Buffer& arena, Stage last);
  // Runs the backward stage, on the arena as the forward stage left it. Returns false instead if a
  // constant would have to be computed again, which takes the arena.
  bool Resume(const Storages& storages, Buffer& arena);
  // Runs both stages, timing each op.
  std::vector<TimedTask> Profile(const Storages& storages, Buffer& arena);

 private:
  struct Binding {
    int placeholder = -1;  // Or else it is a storage of the plan's own.
    void* address = nullptr;
    uint64_t downloads = 0;  // At the last run.
  };

  static std::vector<Binding> Match(const Plan& plan, const Storages& placeholders);
  std::vector<bool> Supplied() const;
  void Supply(const Storages& storages);
  Constants::Memory Start(const Storages& storages, Buffer& arena);
  void ReserveArena(Buffer& arena);
  void Locate(Stage first, Stage last, const Constants::Memory& constants, const Buffer& arena);
  void SetAddresses();
  Program& ProgramOf(Stage first, Stage last);
  std::vector<bool> TasksThatMake(const std::vector<bool>& constants) const;
  void RunStages(Stage first, Stage last);

  std::unique_ptr<const Plan> plan_;
  std::vector<Binding> bindings_;
  Storages storages_;  // Of each binding, in this run.
  Constants constants_;
  size_t bytes_;
  bool has_run_ = false;

  // The addresses that the programs were compiled for, with those of the bindings.
  std::byte* arena_ = nullptr;
  std::vector<std::byte*> constant_addresses_;
  std::map<std::pair<Stage, Stage>, std::unique_ptr<Program>> programs_;
  std::vector<bool> refreshed_;  // The constants that the program of their stage computes.
};

}  // namespace doppio
