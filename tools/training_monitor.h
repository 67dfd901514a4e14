// Turns a solver's reports into progress on a terminal, the rows of --metrics, and a last word.
#pragma once

#include <optional>
#include <sstream>

#include "metrics_file.h"
#include "progress_bar.h"

namespace doppio {

class TrainingMonitor {
 public:
  // `command` is the one that trains, without --weights or --snapshot.
  TrainingMonitor(const caffe::Solver<float>& solver, const std::string& metrics,
                  std::string command)
      : solver_(solver),
        command_(std::move(command)),
        training_("Training", solver.param().max_iter(), "iter") {
    Terminal::Get().Hide({"Solving ", "Learning Rate Policy", "Iteration ", "    Train net output",
                          "    Test net output", "Snapshotting solver state", "Optimization "});
    if (metrics.empty()) return;
    metrics_.emplace(metrics, solver.iter());
    LOG_IF(WARNING, solver.param().display() == 0)
        << "--metrics records training only when it is displayed; set the solver's display";
  }

  void operator()(const caffe::SolverReport& report) {
    if (!report.saved_weights.empty()) {
      (report.saved_state.empty() ? best_ : last_) = {report, score_};
    } else if (!report.values.empty()) {
      if (metrics_) metrics_->Add(report);
      NoteValues(report);
    } else if (report.test_net < 0) {
      training_.Show(report.iteration);
    } else if (report.test_batches > 0) {
      if (report.test_batches == 1)
        testing_.emplace("Testing", solver_.param().test_iter(report.test_net), "batches");
      testing_->Show(report.test_batches);
    }
  }

  // Says what was saved, or how to go on. A run's results are its files, so these lines may fail.
  void Conclude() const {
    Terminal& terminal = Terminal::Get();
    const bool is_finished = solver_.iter() >= solver_.param().max_iter();
    const std::string when = " at iteration " + std::to_string(solver_.iter());
    if (is_finished) {
      terminal.PrintResult("Finished" + when + (last_ || best_ ? "." : ", and saved nothing."));
      if (last_) Describe("Weights: ", *last_);
    } else if (last_) {
      terminal.PrintResult("Stopped" + when + ". To resume:");
      terminal.PrintResult("  " + command_ + " --snapshot=" + ShellWord(last_->files.saved_state));
    }
    if (best_) Describe("Best weights: ", *best_);
    std::cout.flush().clear();
  }

  // Fails if some metrics could not be written.
  void Finish() const {
    if (metrics_) metrics_->Finish();
  }

 private:
  struct Saved {
    caffe::SolverReport files;
    std::string score;
  };

  static void Describe(const char* what, const Saved& saved) {
    Terminal::Get().PrintResult(what + saved.files.saved_weights);
    if (!saved.score.empty()) Terminal::Get().PrintResult("  " + saved.score);
  }

  // "Iteration 1000, test: accuracy 0.8712, loss 0.3521"
  static std::string LineOf(const caffe::SolverReport& report) {
    constexpr size_t kMostValues = 6;
    std::ostringstream line;
    line << "Iteration " << report.iteration << ", " << NetNameOf(report) << std::setprecision(4);
    for (size_t i = 0; i < std::min(report.values.size(), kMostValues); ++i)
      line << (i == 0 ? ": " : ", ") << report.values[i].first << " " << report.values[i].second;
    return line.str() + (report.values.size() > kMostValues ? ", ..." : "");
  }

  // Weights are judged by the first test net if there is one. A snapshot precedes its test.
  void NoteValues(const caffe::SolverReport& report) {
    Terminal::Get().Note(LineOf(report));
    if (report.test_net != (solver_.test_nets().empty() ? -1 : 0)) return;
    score_ = LineOf(report);
    if (last_ && last_->files.iteration == report.iteration) last_->score = score_;
  }

  const caffe::Solver<float>& solver_;
  std::string command_, score_;
  ProgressBar training_;
  std::optional<ProgressBar> testing_;
  std::optional<MetricsFile> metrics_;
  std::optional<Saved> last_, best_;
};

}  // namespace doppio
