// Reading and writing Caffe's files. Every failure is a caffe::Error that names the file.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "caffe/proto/caffe.pb.h"
#include "core/shape.h"

namespace doppio {

// A net's definition in today's format, and where each part of it was written.
struct NetDefinition {
  caffe::NetParameter param;
  std::string file;        // Empty for a net that a program built.
  std::vector<int> lines;  // Of each layer, from 1. Empty if they are not known.
  bool is_quiet = false;   // Whether the net is set up without a log.

  // "train.prototxt:57: ", or as much of it as is known.
  std::string Place(int layer) const;
};

struct SolverDefinition {
  caffe::SolverParameter param;
  std::string file;
  std::map<std::string, int> lines;  // Of each top-level field that is written, by name.
  // The nets that are written inside the solver, in the order of their fields.
  std::vector<NetDefinition> net_param, train_net_param, test_net_param;

  // "solver.prototxt:9: ", or as much of it as is known.
  std::string Place(const std::string& field) const;
};

// In the order of the old solver_type.
constexpr const char* kSolverTypes[] = {"SGD",     "Nesterov", "AdaGrad",
                                        "RMSProp", "AdaDelta", "Adam"};

// Fails if a field or value that `make LAYERS=` added is set, since `reader` would ignore it.
void RefuseForkFields(const google::protobuf::Message& settings, const char* reader);

NetDefinition ReadNet(const std::string& path);
NetDefinition DefineNet(const caffe::NetParameter& param);
SolverDefinition ReadSolver(const std::string& path);
SolverDefinition DefineSolver(const caffe::SolverParameter& param);

// A .caffemodel in today's format: whole, or only the names and blobs of its layers, which works
// for any fork's. These three also read HDF5; formats/hdf5.h writes it.
caffe::NetParameter ReadBinaryNet(const std::string& path);
caffe::NetParameter ReadWeights(const std::string& path);
caffe::SolverState ReadSolverState(const std::string& path);
caffe::BlobProto ReadBlob(const std::string& path);

// From a file's bytes. The path only names it in messages.
NetDefinition ParseNet(const std::string& path, std::string bytes);
caffe::NetParameter ParseWeights(const std::string& path, const std::string& bytes);

// Any message, as it is stored.
void ReadBinary(const std::string& path, google::protobuf::Message& message);

// The file appears under its name whole or not at all.
void WriteBinary(const google::protobuf::Message& message, const std::string& path);

}  // namespace doppio
