// Reading nets and solvers of any age into today's format. Failures throw caffe::Error.
#pragma once

#include <string>

#include "caffe/proto/caffe.pb.h"

namespace caffe {

void ReadNetParamsFromTextFileOrDie(const std::string& path, NetParameter* param);
void ReadNetParamsFromBinaryFileOrDie(const std::string& path, NetParameter* param);
void ReadSolverParamsFromTextFileOrDie(const std::string& path, SolverParameter* param);

}  // namespace caffe
