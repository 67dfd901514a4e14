// Turns a solver's reports into progress bars, and into the rows of --metrics.
#pragma once

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <optional>

#include "caffe/solver.hpp"
#include "progress_bar.h"

namespace doppio {

// A CSV file with a row for each value, written as it comes.
class MetricsFile {
 public:
  // A resumed run keeps the rows from before its first iteration.
  MetricsFile(std::string path, int first_iteration) : path_(std::move(path)) {
    std::error_code error;
    std::ifstream old;
    if (std::filesystem::is_regular_file(path_, error)) old.open(path_, std::ios::binary);
    std::string row;
    if (std::getline(old, row) && row.find(kHeading) > 3)  // After any byte-order mark.
      throw caffe::Error("--metrics=" + path_ +
                         " would overwrite a file that holds something else; choose another name");
    size_t kept = old.good() ? row.size() + 1 : 0;
    while (std::getline(old, row) && !old.eof() &&
           std::strtol(row.c_str(), nullptr, 10) < first_iteration) {
      kept += row.size() + 1;
      earlier_seconds_ = std::strtod(row.c_str() + row.find(',') + 1, nullptr);
    }
    if (old.is_open()) std::filesystem::resize_file(path_, kept, error);
    file_.open(path_, std::ios::binary | std::ios::app);
    if (kept == 0) file_ << kHeading << '\n';
    if (!file_.flush()) throw caffe::Error(Failure());
  }

  // A full disk is no reason to stop training.
  void Add(const caffe::SolverReport& report) {
    if (!file_) return;
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
    const std::string net = report.test_net < 0    ? "train"
                            : report.test_net == 0 ? "test"
                                                   : "test" + std::to_string(report.test_net);
    for (const auto& [name, value] : report.values) {
      file_ << report.iteration << ',' << std::fixed << std::setprecision(3)
            << earlier_seconds_ + elapsed.count() << ',' << net << ',';
      WriteText(name);
      file_ << ',' << std::defaultfloat << std::setprecision(7) << value << '\n';
    }
    LOG_IF(WARNING, !file_.flush()) << Failure();
  }

 private:
  static constexpr const char* kHeading = "iteration,seconds,net,name,value";

  std::string Failure() const { return "cannot write " + path_ + ": " + std::strerror(errno); }

  // On one line, and never as a spreadsheet's formula.
  void WriteText(std::string text) {
    std::ranges::replace_if(
        text, [](char c) { return c == '\n' || c == '\r'; }, ' ');
    if (text.find_first_of("=+-@\t") == 0) text.insert(0, "'");
    text.find_first_of(",\"") == std::string::npos ? file_ << text
                                                   : file_ << std::quoted(text, '"', '"');
  }

  std::string path_;
  std::ofstream file_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double earlier_seconds_ = 0;
};

class TrainingMonitor {
 public:
  TrainingMonitor(const caffe::Solver<float>& solver, const std::string& metrics)
      : param_(solver.param()), training_("Training", param_.max_iter(), "iter") {
    if (metrics.empty()) return;
    metrics_.emplace(metrics, solver.iter());
    LOG_IF(WARNING, param_.display() == 0)
        << "--metrics records training only when it is displayed; set the solver's display";
  }

  void operator()(const caffe::SolverReport& report) {
    if (!report.values.empty()) {
      if (metrics_) metrics_->Add(report);
    } else if (report.test_net < 0) {
      training_.Show(report.iteration);
    } else if (report.test_batches > 0) {
      if (report.test_batches == 1)
        testing_.emplace("Testing", param_.test_iter(report.test_net), "batches");
      testing_->Show(report.test_batches);
    }
  }

 private:
  const caffe::SolverParameter& param_;
  ProgressBar training_;
  std::optional<ProgressBar> testing_;
  std::optional<MetricsFile> metrics_;
};

}  // namespace doppio
