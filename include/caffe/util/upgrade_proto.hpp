// Reading nets and solvers of any age into today's format. Failures throw caffe::Error.
#pragma once

#include "caffe/common.hpp"
#include "caffe/proto/caffe.pb.h"

namespace caffe {

void ReadNetParamsFromTextFileOrDie(const std::string& path, NetParameter* param);
void ReadNetParamsFromBinaryFileOrDie(const std::string& path, NetParameter* param);
void ReadSolverParamsFromTextFileOrDie(const std::string& path, SolverParameter* param);

// The same for a message that has been read.
bool UpgradeNetAsNeeded(const string& file, NetParameter* param);
inline bool NetNeedsUpgrade(NetParameter param) {
  const string before = param.SerializePartialAsString();
  return UpgradeNetAsNeeded("", &param) && param.SerializePartialAsString() != before;
}
bool UpgradeSolverType(SolverParameter* param);  // Returns whether there was anything to do.
inline bool SolverNeedsTypeUpgrade(const SolverParameter& param) { return param.has_solver_type(); }
inline bool UpgradeSolverAsNeeded(const string& /*file*/, SolverParameter* param) {
  return !SolverNeedsTypeUpgrade(*param) || UpgradeSolverType(param);
}

// Single steps, which leave the net's inputs as they are.
void UpgradeV0PaddingLayers(const NetParameter& old, NetParameter* upgraded);
bool UpgradeV0Net(const NetParameter& old, NetParameter* upgraded);  // To V1.
bool UpgradeV1Net(const NetParameter& old, NetParameter* upgraded);
string UpgradeV1LayerType(V1LayerParameter::LayerType type);

}  // namespace caffe
