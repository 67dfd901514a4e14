// What a caffe::Solver is inside.
#pragma once

#include <chrono>
#include <deque>

#include "caffe/solver.hpp"
#include "net/network.h"
#include "ops/group.h"
#include "solver/rates.h"

namespace doppio {

class Trainer {
 public:
  using Net = caffe::Net<float>;

  explicit Trainer(SolverDefinition definition);

  void Solve();
  void Step(int iterations);
  // The end of an iteration whose passes the program has run itself.
  void ApplyUpdate();
  float NextRate() const { return RateSchedule(rates_).Advance(iteration_); }

  void Join(const caffe::Ranks& ranks);
  void TestAll();
  void Snapshot();
  void Restore(const std::string& state_file);

  const caffe::SolverParameter& param() const { return definition_.param; }
  int iteration() const { return iteration_ + unfinished_; }

  caffe::Shared<Net> net;
  caffe::SharedVector<Net> test_nets;
  caffe::ActionCallback action;
  std::function<void(const caffe::SolverReport&)> report;
  std::vector<caffe::Solver<float>::Callback*> callbacks;
  std::function<void()> own_update;  // A subclass's, which may call ApplyUpdate().

 private:
  friend class caffe::Solver<float>;

  Network& network() const { return net->network(); }
  Model& model() const { return network().model(); }
  Group* group() const { return model().group.get(); }
  bool is_first_rank() const { return group() == nullptr || group()->rank == 0; }
  bool calls_back() const { return !callbacks.empty() || own_update; }
  void LoadWeights(const std::string& file);
  void PrepareSteps();
  void StartTogether();
  bool AgreesAt(int iteration) const;
  static bool Falls(int period, int iteration) { return period > 0 && iteration % period == 0; }
  bool TestsAt(int iteration) const;
  int Horizon(int stop) const;
  void SetRates(int64_t last_pass, int iterations);
  void Notify(void (caffe::Solver<float>::Callback::*event)());
  void RunUntil(int end);
  void RunIteration();
  void CollectLosses();
  void ShowLossToRates();
  // Counts and logs those that have run. An action that uses the solver comes before this.
  void FinishIterations();
  void FinishIteration(std::optional<double> loss);
  void HearRequest();
  void Agree();

  // In reports.cpp, with TestAll().
  void Report(const caffe::SolverReport& progress) const;
  double Smoothed(double loss);
  void Display(double loss, float rate);
  void Test(int index);

  // In snapshots.cpp, with Snapshot() and Restore().
  bool saves_hdf5() const { return param().snapshot_format() == caffe::SolverParameter::HDF5; }
  void CheckSnapshotsPossible() const;
  // Each fails if another process trains on the snapshot_prefix, and else keeps such out: while the
  // result lives, or, if steps take snapshots, until prefix_lock_ is reset.
  std::shared_ptr<const void> LockPrefix() const;
  void LockPrefixForSteps();
  void WriteSnapshot(caffe::SolverState& state);
  // After a failure of the run that began at that iteration and time.
  void Rescue(int start, std::chrono::steady_clock::time_point start_time);
  void KeepIfBest(double score);
  std::string SnapshotPath(const std::string& ending) const;
  template <class Message>
  void Save(const char* what, const Message& message, const std::string& path) const;
  caffe::NetParameter WeightsToSave() const;

  SolverDefinition definition_;
  RateSchedule rates_;
  Optimizer optimizer_;
  int iteration_ = 0, saved_iteration_ = -1;
  bool has_weights_ = false, has_started_ = false, diverged_ = false;
  bool is_in_own_update_ = false;
  bool is_in_step_ = false;                                   // With the other ranks.
  bool stop_heard_ = false, snapshot_heard_ = false;          // By this rank.
  bool stop_requested_ = false, snapshot_requested_ = false;  // As all ranks agree.
  std::optional<double> best_score_;
  uint64_t best_checksum_ = 0;  // Of the weights that had that score.
  std::shared_ptr<const void> prefix_lock_;

  // The net's passes up to the last of the solver's own, those whose losses have been read, and
  // those of finished iterations.
  int64_t own_passes_ = 0, collected_ = 0, finished_passes_ = 0;
  int unfinished_ = 0;
  std::vector<float> pass_losses_;    // Of iterations that have run but are not finished.
  std::deque<double> recent_losses_;  // The last average_loss.
  int displayed_iteration_ = 0;
  std::chrono::steady_clock::time_point displayed_time_;
};

}  // namespace doppio
