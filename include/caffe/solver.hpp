// Trains a net, tests it, and takes snapshots, as a SolverParameter says.
#pragma once

#include <functional>

#include "caffe/net.hpp"
#include "caffe/parallel.hpp"

namespace doppio {
class Trainer;
struct SolverDefinition;
}  // namespace doppio

namespace caffe {

namespace SolverAction {
enum Enum : uint8_t { NONE, STOP, SNAPSHOT };
}

// Asked after each iteration and each test batch.
using ActionCallback = std::function<SolverAction::Enum()>;

// Where a solver is. It reports after each iteration and each test batch; and again, with values,
// whenever it logs some; and with their paths, whenever it has saved files.
struct SolverReport {
  int iteration = 0;
  int test_net = -1, test_batches = 0;  // During a test: which, and how many batches it has run.
  vector<pair<string, double>> values{};
  string saved_weights{}, saved_state{};  // The weights of keep_best have no state.
};

template <typename Dtype>
class Solver {
  static_assert(std::is_same<Dtype, float>::value, "Doppio computes in float: use Solver<float>");

 public:
  // Changes what was read before it takes effect.
  using Edit = std::function<void(SolverParameter&)>;

  explicit Solver(const SolverParameter& param, const Edit& edit = nullptr);
  explicit Solver(const string& file, const Edit& edit = nullptr);
  virtual ~Solver();

  // Trains to max_iter, from a solver state if one is given, and ends with a snapshot and a test.
  void Solve(const char* resume_file = nullptr);
  void Solve(const string& resume_file) { Solve(resume_file.c_str()); }
  // That many iterations, with none of the work at the end.
  void Step(int iterations);
  // Ends an iteration whose passes the program has run itself: updates the weights from the diffs.
  // Step calls a subclass's own in place of each update.
  virtual void ApplyUpdate();
  Dtype GetLearningRate() const;  // Of the next update.
  void set_base_lr(Dtype rate);
  void Snapshot();
  void Restore(const char* state_file);
  void SetActionFunction(ActionCallback action);
  void SetReportFunction(std::function<void(const SolverReport&)> report);
  void TestAll();
  // Before the first step: trains together with the other ranks, from the weights of the first.
  // Only that one tests and saves, but all must take the same steps.
  void Join(const Ranks& ranks);

  // In each iteration: before the passes, and between them and the update, which uses the diffs.
  class Callback {
   public:
    virtual ~Callback() = default;
    virtual void on_start() = 0;
    virtual void on_gradients_ready() = 0;
  };
  // It must outlive the training.
  void add_callback(Callback* callback);
  const vector<Callback*>& callbacks() const;

  const SolverParameter& param() const { return param_; }
  const char* type() const { return param().type().c_str(); }
  Shared<Net<Dtype>> net() const { return net_; }
  const SharedVector<Net<Dtype>>& test_nets() const { return test_nets_; }
  int iter() const;
  // One blob for each learnable parameter; with AdaDelta and Adam, then a second for each.
  const vector<shared_ptr<Blob<Dtype>>>& history() const;

 private:
  Solver(doppio::SolverDefinition definition, const Edit& edit);
  doppio::Trainer& TrainerForSteps();
  std::unique_ptr<doppio::Trainer> trainer_;

 protected:
  // A subclass may change these between steps.
  SolverParameter& param_;
  Shared<Net<Dtype>>& net_;
  SharedVector<Net<Dtype>>& test_nets_;
  int &iter_, &current_step_;
};

extern template class Solver<float>;

template <typename Dtype>
struct SolverRegistry {
  // The caller owns the solver.
  static Solver<Dtype>* CreateSolver(const SolverParameter& param) {
    return new Solver<Dtype>(param);
  }
  using CreatorRegistry = map<string, Solver<Dtype>* (*)(const SolverParameter&)>;
  static CreatorRegistry& Registry();  // This thread's copy, to be read.
};

}  // namespace caffe
