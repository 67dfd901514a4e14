// What a solver's definition asks for. Each function fails, naming the line, if that makes no
// sense.
#pragma once

#include "caffe/net.hpp"
#include "formats/files.h"
#include "ops/update_rule.h"

namespace doppio {

struct Model;

void CheckCounts(const SolverDefinition& solver);
UpdateRule RuleOf(const SolverDefinition& solver);

// The nets, each with the state that it is to have.
NetDefinition TrainNetOf(const SolverDefinition& solver);
std::vector<NetDefinition> TestNetsOf(const SolverDefinition& solver);

// Without one, or if it is a folder, the solver file's name serves.
std::string SnapshotPrefixOf(const SolverDefinition& solver);

// Fails unless they name the classes as the training net does, and can serve keep_best.
void CheckTestNets(const SolverDefinition& solver, caffe::Net<float>& net,
                   const std::vector<std::shared_ptr<caffe::Net<float>>>& tests);

void WarnIfNothingLearns(const Model& model);

}  // namespace doppio
