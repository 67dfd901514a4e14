// Solvers whose class decides the rule, whatever the definition's `type` says.
#pragma once

#include "caffe/solver.hpp"

namespace caffe {

#define CAFFE_SOLVER(type)                                                                    \
  template <typename Dtype>                                                                   \
  struct type##Solver : Solver<Dtype> {                                                       \
    template <class FileOrParam>                                                              \
    explicit type##Solver(const FileOrParam& definition)                                      \
        : Solver<Dtype>(definition, [](SolverParameter& param) { param.set_type(#type); }) {} \
  }
CAFFE_SOLVER(SGD);
CAFFE_SOLVER(Nesterov);
CAFFE_SOLVER(AdaGrad);
CAFFE_SOLVER(RMSProp);
CAFFE_SOLVER(AdaDelta);
CAFFE_SOLVER(Adam);
#undef CAFFE_SOLVER

}  // namespace caffe
