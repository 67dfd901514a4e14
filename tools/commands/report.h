// What caffe classify finds in an image, and how it prints that.
#pragma once

#include <string>
#include <vector>

#include "caffe/predictor.hpp"

namespace doppio {

// Writes to the standard output as text, csv or json.
class Report {
 public:
  Report(std::string format, bool has_boxes);
  Report(const Report&) = delete;
  Report& operator=(const Report&) = delete;
  ~Report();

  void Add(const std::string& image, const std::vector<caffe::Finding>& findings);

 private:
  void AddJson(const std::string& image, const std::vector<caffe::Finding>& findings);

  std::string format_;
  bool has_boxes_;
  const char* separator_ = "";
};

}  // namespace doppio
