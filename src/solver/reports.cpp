// What a Trainer shows of its progress: the loss, the outputs and the tests.
#include <numeric>

#include "caffe/util/outputs.hpp"
#include "solver/test_scores.h"
#include "solver/trainer.h"

namespace doppio {
namespace {

void LogOutputs(const char* net, const caffe::OutputMeans& outputs) {
  int number = 0;
  for (const std::string& line : outputs.Lines())
    LOG(INFO) << "    " << net << " net output #" << number++ << ": " << line;
}

}  // namespace

void Trainer::Report(const caffe::SolverReport& progress) const {
  if (!report) return;
  const UserCode user_code;
  report(progress);
}

double Trainer::Smoothed(double loss) {
  recent_losses_.push_back(loss);
  while (std::ssize(recent_losses_) > param().average_loss()) recent_losses_.pop_front();
  return std::accumulate(recent_losses_.begin(), recent_losses_.end(), 0.0) /
         static_cast<double>(recent_losses_.size());
}

void Trainer::Display(double loss, float rate) {
  if (param().debug_info()) net->network().LogProbes(true, true);
  const auto now = std::chrono::steady_clock::now();
  const double seconds =
      std::chrono::duration<double>(now - std::exchange(displayed_time_, now)).count();
  const int iterations = iteration_ - std::exchange(displayed_iteration_, iteration_);
  LOG(INFO) << "Iteration " << iteration_ << " (" << iterations / seconds << " iter/s, " << seconds
            << "s/" << param().display() << " iters), loss = " << loss;
  caffe::OutputMeans outputs(*net);
  outputs.Add();
  LogOutputs("Train", outputs);
  caffe::SolverReport values{.iteration = iteration_, .values = {{"loss", loss}, {"lr", rate}}};
  for (const auto& value : outputs.Values()) {
    if (value.first != "loss") values.values.push_back(value);
  }
  Report(values);
}

void Trainer::TestAll() {
  if (!is_first_rank()) return;
  std::vector<int64_t> passes;
  for (const auto& test : test_nets) {
    test->network().FollowSeed();
    passes.push_back(test->network().passes());
  }
  for (int index = 0; index < std::ssize(test_nets) && !stop_heard_; ++index) Test(index);
  // A run that resumes here tests again, and is to see the same batches.
  for (size_t index = 0; stop_heard_ && index < test_nets.size(); ++index) {
    test_nets[index]->network().SetPasses(passes[index]);
  }
}

void Trainer::Test(int index) {
  LOG(INFO) << "Iteration " << iteration_ << ", Testing net (#" << index << ")";
  Net& test = *test_nets[index];
  const CallLock lock = test.network().LockCall();
  test.ShareTrainedLayersWith(net.get());
  caffe::OutputMeans outputs(test);
  PooledScores pooled(param(), test);
  const bool pools = PooledScores::RowWidth(param()) > 0;
  double loss = 0;
  for (int batch = 0; batch < param().test_iter(index); ++batch) {
    HearRequest();
    if (stop_heard_) {
      LOG(INFO) << "Test interrupted.";
      return;
    }
    float batch_loss = 0;
    test.Forward(&batch_loss);
    Report({iteration_, index, batch + 1});
    loss += batch_loss / static_cast<double>(param().test_iter(index));
    pools ? pooled.Add() : outputs.Add();
  }
  LOG_IF(INFO, param().test_compute_loss()) << "Test loss: " << loss;
  if (!pools) LogOutputs("Test", outputs);
  const caffe::SolverReport result{iteration_, index, param().test_iter(index),
                                   pools ? pooled.Log() : outputs.Values()};
  Report(result);
  for (const auto& [name, score] : result.values) {
    if (index == 0 && name == param().keep_best()) KeepIfBest(score);
  }
}

}  // namespace doppio
