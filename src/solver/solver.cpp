#include "caffe/solver.hpp"

#include "caffe/sgd_solvers.hpp"
#include "solver/trainer.h"

namespace caffe {

template <typename Dtype>
Solver<Dtype>::Solver(doppio::SolverDefinition definition, const Edit& edit)
    : trainer_([&] {
        if (edit) edit(definition.param);
        return std::make_unique<doppio::Trainer>(std::move(definition));
      }()),
      param_(trainer_->definition_.param),
      net_(trainer_->net),
      test_nets_(trainer_->test_nets),
      iter_(trainer_->iteration_),
      current_step_(trainer_->rates_.step) {}

template <typename Dtype>
Solver<Dtype>::Solver(const SolverParameter& param, const Edit& edit)
    : Solver(doppio::DefineSolver(param), edit) {}

template <typename Dtype>
Solver<Dtype>::Solver(const string& file, const Edit& edit)
    : Solver(doppio::ReadSolver(file), edit) {}

template <typename Dtype>
Solver<Dtype>::~Solver() = default;

// Only our own classes are sure to have the update that can be fused with the passes.
template <typename Dtype>
doppio::Trainer& Solver<Dtype>::TrainerForSteps() {
  const auto is_one_of = [&]<template <class> class... Classes>() {
    return ((typeid(*this) == typeid(Classes<Dtype>)) || ...);
  };
  if (!is_one_of.template operator()<caffe::Solver, SGDSolver, NesterovSolver, AdaGradSolver,
                                     RMSPropSolver, AdaDeltaSolver, AdamSolver>())
    trainer_->own_update = [this] { ApplyUpdate(); };
  return *trainer_;
}

template <typename Dtype>
void Solver<Dtype>::Solve(const char* resume_file) {
  const doppio::CallLock lock = net()->network().LockCall();
  if (resume_file != nullptr) Restore(resume_file);
  TrainerForSteps().Solve();
}

template <typename Dtype>
void Solver<Dtype>::Step(int iterations) {
  const doppio::CallLock lock = net()->network().LockCall();
  TrainerForSteps().Step(iterations);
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
  param_.set_base_lr(rate);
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
auto Solver<Dtype>::callbacks() const -> const vector<Callback*>& {
  return trainer_->callbacks;
}

template <typename Dtype>
const vector<shared_ptr<Blob<Dtype>>>& Solver<Dtype>::history() const {
  return trainer_->optimizer_.history;
}

template <typename Dtype>
int Solver<Dtype>::iter() const {
  return trainer_->iteration();
}

template <typename Dtype>
auto SolverRegistry<Dtype>::Registry() -> CreatorRegistry& {
  thread_local CreatorRegistry registry;
  for (const char* type : doppio::kSolverTypes) registry[type] = CreateSolver;
  return registry;
}

template class Solver<float>;
template struct SolverRegistry<float>;

}  // namespace caffe
