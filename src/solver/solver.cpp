#include "caffe/solver.hpp"

#include "solver/trainer.h"

namespace caffe {
namespace {

std::unique_ptr<doppio::Trainer> NewTrainer(doppio::SolverDefinition definition,
                                            const Solver<float>::Edit& edit) {
  if (edit) edit(definition.param);
  return std::make_unique<doppio::Trainer>(std::move(definition));
}

}  // namespace

template <typename Dtype>
Solver<Dtype>::Solver(const SolverParameter& param, const Edit& edit)
    : trainer_(NewTrainer(doppio::DefineSolver(param), edit)) {}

template <typename Dtype>
Solver<Dtype>::Solver(const string& file, const Edit& edit)
    : trainer_(NewTrainer(doppio::ReadSolver(file), edit)) {}

template <typename Dtype>
Solver<Dtype>::~Solver() = default;

template <typename Dtype>
void Solver<Dtype>::Solve(const char* resume_file) {
  const doppio::CallLock lock = net()->network().LockCall();
  if (resume_file != nullptr) Restore(resume_file);
  trainer_->Solve();
}

template <typename Dtype>
void Solver<Dtype>::Step(int iterations) {
  const doppio::CallLock lock = net()->network().LockCall();
  trainer_->Step(iterations);
}

template <typename Dtype>
void Solver<Dtype>::ApplyUpdate() {
  const doppio::CallLock lock = net()->network().LockCall();
  trainer_->ApplyUpdate();
}

template <typename Dtype>
Dtype Solver<Dtype>::GetLearningRate() const {
  const doppio::StateLock lock = net()->network().LockState();
  return trainer_->NextRate();
}

template <typename Dtype>
void Solver<Dtype>::set_base_lr(Dtype rate) {
  const doppio::StateLock lock = net()->network().LockState();
  trainer_->SetBaseRate(rate);
}

template <typename Dtype>
void Solver<Dtype>::Snapshot() {
  const doppio::CallLock lock = net()->network().LockCall();
  trainer_->Snapshot();
}

template <typename Dtype>
void Solver<Dtype>::Restore(const char* state_file) {
  const doppio::CallLock lock = net()->network().LockCall();
  trainer_->Restore(state_file);
}

template <typename Dtype>
void Solver<Dtype>::SetActionFunction(ActionCallback action) {
  const doppio::CallLock lock = net()->network().LockCall();
  trainer_->action = std::move(action);
}

template <typename Dtype>
void Solver<Dtype>::SetReportFunction(std::function<void(const SolverReport&)> report) {
  const doppio::CallLock lock = net()->network().LockCall();
  trainer_->report = std::move(report);
}

template <typename Dtype>
void Solver<Dtype>::Join(const Ranks& ranks) {
  const doppio::CallLock lock = net()->network().LockCall();
  trainer_->Join(ranks);
}

template <typename Dtype>
void Solver<Dtype>::TestAll() {
  const doppio::CallLock lock = net()->network().LockCall();
  trainer_->TestAll();
}

template <typename Dtype>
void Solver<Dtype>::add_callback(Callback* callback) {
  const doppio::CallLock lock = net()->network().LockCall();
  trainer_->callbacks.push_back(callback);
}

template <typename Dtype>
const SolverParameter& Solver<Dtype>::param() const {
  return trainer_->param();
}

template <typename Dtype>
shared_ptr<Net<Dtype>> Solver<Dtype>::net() const {
  return trainer_->net;
}

template <typename Dtype>
const vector<shared_ptr<Net<Dtype>>>& Solver<Dtype>::test_nets() const {
  return trainer_->test_nets;
}

template <typename Dtype>
int Solver<Dtype>::iter() const {
  return trainer_->iteration();
}

template class Solver<float>;

}  // namespace caffe
