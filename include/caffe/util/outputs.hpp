// A net's outputs as Caffe's log gives them, and its lists of files as flags give them.
#pragma once

#include "caffe/net.hpp"

namespace caffe {

// The mean of each value of each output, over some passes.
class OutputMeans {
 public:
  explicit OutputMeans(const Net<float>& net) : net_(net), sums_(net.num_outputs()) {}

  // Counts the outputs as they are now.
  void Add();

  // "loss = 0.25 (* 2 = 0.5 loss)", for each value.
  vector<string> Lines() const;
  // The same means by name: "loss", or "scores[0]" and so on.
  vector<pair<string, double>> Values() const;

 private:
  struct Sum {
    double total = 0;
    int passes = 0;  // An output's size may change from pass to pass.
  };

  const Net<float>& net_;
  vector<vector<Sum>> sums_;
};

// The parts of "a,b", less the spaces around them and any that are empty.
vector<string> SplitList(const string& list);

}  // namespace caffe
