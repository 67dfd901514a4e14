// The file of train --metrics.
#pragma once

#include <cerrno>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <optional>
#include <utility>

#include "caffe/solver.hpp"
#include "caffe/util/files.hpp"

namespace doppio {

// "train", "test", "test1" and so on.
inline std::string NetNameOf(const caffe::SolverReport& report) {
  if (report.test_net < 0) return "train";
  return report.test_net == 0 ? "test" : "test" + std::to_string(report.test_net);
}

// A CSV file with a row for each value, written as it comes.
class MetricsFile {
 public:
  // A resumed run keeps the rows from before its first iteration. The others stay until this run
  // has a row of its own, since it may yet be refused.
  MetricsFile(std::string path, int first_iteration) : path_(std::move(path)) {
    std::error_code error;
    std::ifstream old;
    if (std::filesystem::is_regular_file(path_, error)) old.open(path_, std::ios::binary);
    std::string row;
    if (std::getline(old, row)) {
      if (row.find(kHeading) > 3)  // After any byte-order mark.
        throw caffe::Error(
            "--metrics=" + path_ +
            " would overwrite a file that holds something else; choose another name");
      kept_ = row + '\n';
    }
    while (std::getline(old, row) && !old.eof()) {
      const int64_t iteration = std::strtol(row.c_str(), nullptr, 10);
      if (iteration < first_iteration) {
        *kept_ += row + '\n';
        earlier_seconds_ = std::strtod(row.c_str() + row.find(',') + 1, nullptr);
      }
      // A resumed run repeats only the rows of its first iteration for certain.
      loses_rows_ |= iteration > first_iteration || first_iteration == 0;
    }
    file_.open(path_, std::ios::binary | std::ios::app);
    if (!kept_) file_ << kHeading << '\n';
    if (!file_.flush()) throw caffe::Error(Failure());
  }

  // A full disk is no reason to stop training, so a failure waits for Finish().
  void Add(const caffe::SolverReport& report) {
    if (!failure_.empty()) return;
    try {
      if (kept_) DropLaterRows();
      Write(report);
    } catch (const caffe::Error& error) {
      failure_ = error.what();
      LOG(WARNING) << failure_ << "; training goes on without metrics";
    }
  }

  void Finish() const {
    if (!failure_.empty()) throw caffe::Error("the metrics are incomplete: " + failure_);
  }

 private:
  static constexpr const char* kHeading = "iteration,seconds,net,name,value";

  void DropLaterRows() {
    file_.close();
    if (loses_rows_) caffe::SetAside(path_);
    caffe::WriteWholeFile(path_, *std::exchange(kept_, std::nullopt));
    file_.open(path_, std::ios::binary | std::ios::app);
  }

  void Write(const caffe::SolverReport& report) {
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
    for (const auto& [name, value] : report.values) {
      file_ << report.iteration << ',' << std::fixed << std::setprecision(3)
            << earlier_seconds_ + elapsed.count() << ',' << NetNameOf(report) << ',';
      WriteText(name);
      file_ << ',' << std::defaultfloat << std::setprecision(7) << value << '\n';
    }
    if (!file_.flush()) throw caffe::Error(Failure());
  }

  std::string Failure() const { return "cannot write " + path_ + ": " + std::strerror(errno); }

  // On one line, and never as a spreadsheet's formula.
  void WriteText(std::string text) {
    std::ranges::replace_if(
        text, [](char c) { return c == '\n' || c == '\r'; }, ' ');
    if (text.find_first_of("=+-@\t") == 0) text.insert(0, "'");
    text.find_first_of(",\"") == std::string::npos ? file_ << text
                                                   : file_ << std::quoted(text, '"', '"');
  }

  std::string path_, failure_;
  std::optional<std::string> kept_;  // What is to remain of a file that was there.
  bool loses_rows_ = false;
  std::ofstream file_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double earlier_seconds_ = 0;
};

}  // namespace doppio
