// HDF5 files. The library is a module, loaded when the first is opened.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "caffe/proto/caffe.pb.h"
#include "core/shape.h"

namespace doppio {

// Names are paths within the file, like "data/conv1/0". Numbers convert from any stored type.
class Hdf5File {
 public:
  virtual ~Hdf5File() = default;

  virtual bool Has(const std::string& name) = 0;
  virtual std::vector<std::string> List(const std::string& group) = 0;  // Sorted.
  virtual Shape ShapeOf(const std::string& name) = 0;
  // `values` has room for the whole dataset. The type is kFloat, kInt or kByte.
  virtual void Read(const std::string& name, DType type, void* values) = 0;
  virtual std::string ReadText(const std::string& name) = 0;

  virtual void AddGroup(const std::string& name) = 0;
  virtual void Write(const std::string& name, const Shape& shape, DType type,
                     const void* values) = 0;
  virtual void WriteText(const std::string& name, const std::string& text) = 0;
  // Adds rows to a dataset, which the first call makes.
  virtual void Append(const std::string& name, const Shape& shape, const float* values) = 0;
  // Gives a new file its name. Without this call it is removed.
  virtual void Finish() = 0;
  // Gives it its name while rows can still be appended.
  virtual void Publish() = 0;

  // What the module exports.
  using Open = Hdf5File*(const std::string& path, bool create);
};

// Goes by the file's content.
bool IsHdf5(const std::string& path);
std::unique_ptr<Hdf5File> OpenHdf5(const std::string& path);
std::unique_ptr<Hdf5File> CreateHdf5(const std::string& path);

// Caffe stores a shared blob only under its owner. Other layers get an empty BlobProto for it, or
// none if it is their last.
caffe::NetParameter ReadHdf5Weights(const std::string& path);
caffe::SolverState ReadHdf5State(const std::string& path);

// The file appears under its name whole or not at all.
void WriteHdf5(const caffe::NetParameter& weights, const std::string& path);
void WriteHdf5(const caffe::SolverState& state, const std::string& path);

}  // namespace doppio
