// Solvers whose class decides the rule, whatever the definition's `type` says.
#pragma once

#include "caffe/solver.hpp"

namespace caffe {

template <typename Dtype>
struct SGDSolver : Solver<Dtype> {
  template <class FileOrParam>
  explicit SGDSolver(const FileOrParam& definition, const char* type = "SGD")
      : Solver<Dtype>(definition, [type](SolverParameter& param) { param.set_type(type); }) {}
};

#define CAFFE_SOLVER(type)                                                                        \
  template <typename Dtype>                                                                       \
  struct type##Solver : SGDSolver<Dtype> {                                                        \
    template <class FileOrParam>                                                                  \
    explicit type##Solver(const FileOrParam& definition) : SGDSolver<Dtype>(definition, #type) {} \
  }
CAFFE_SOLVER(Nesterov);
CAFFE_SOLVER(AdaGrad);
CAFFE_SOLVER(RMSProp);
CAFFE_SOLVER(AdaDelta);
CAFFE_SOLVER(Adam);
#undef CAFFE_SOLVER

}  // namespace caffe
