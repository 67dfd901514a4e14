// What caffe classify finds in an image, and how it prints that.
#pragma once

#include <string>
#include <vector>

namespace doppio {

struct Finding {
  int label;
  float score;
  std::vector<float> box{};  // x1, y1, x2 and y2 in pixels, from a detector.
};

// Writes to the standard output as text, csv or json.
class Report {
 public:
  // Without `names`, the classes go by their numbers.
  Report(std::string format, std::vector<std::string> names, bool has_boxes);
  Report(const Report&) = delete;
  Report& operator=(const Report&) = delete;
  ~Report();

  std::string Name(int label) const;
  void Add(const std::string& image, const std::vector<Finding>& findings);

 private:
  void AddJson(const std::string& image, const std::vector<Finding>& findings);

  std::string format_;
  std::vector<std::string> names_;
  bool has_boxes_;
  const char* separator_ = "";
};

}  // namespace doppio
