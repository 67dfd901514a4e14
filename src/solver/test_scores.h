// The scores of a test that are no means of its passes, but come from all of them together.
#pragma once

#include <map>

#include "caffe/net.hpp"

namespace doppio {

// By eval_type: the mean average precision of each output of DetectionEvaluate, or the mean
// intersection over union of each of SegmentationEvaluate. An output of one value gets its mean.
class PooledScores {
 public:
  PooledScores(const caffe::SolverParameter& param, const caffe::Net<float>& net)
      : param_(param), net_(net), outputs_(net.num_outputs()) {}

  // The values of each row of an output under this eval_type, or 0 if nothing is pooled.
  static int RowWidth(const caffe::SolverParameter& param);

  // Counts the outputs as they are now.
  void Add();
  // By the outputs' names. It logs them, and what the solver asks for of each class.
  std::vector<std::pair<std::string, double>> Log() const;

 private:
  struct Class {
    double total = 0, shared = 0;  // Its boxes; or the pixels of its union and its intersection.
    std::vector<std::pair<float, bool>> detections;  // The score of each, and whether it is true.
  };
  double AveragePrecision(Class scores) const;

  const caffe::SolverParameter& param_;
  const caffe::Net<float>& net_;
  std::vector<std::map<float, Class>> outputs_;
};

}  // namespace doppio
