// The file of an HDF5Output layer.
#pragma once

#include "formats/hdf5.h"

namespace doppio {

// Appends rows to the datasets "data" and "label". The file gets its name when this is destroyed
// without a throw, or the process exits. A forked process may end with neither, as the workers of
// Python's multiprocessing do, so there it gets its name at once and is complete after each call.
class Hdf5Output {
 public:
  explicit Hdf5Output(std::string path);
  Hdf5Output(const Hdf5Output&) = delete;
  Hdf5Output& operator=(const Hdf5Output&) = delete;
  ~Hdf5Output();

  void Append(const std::vector<const float*>& values, std::vector<Shape> shapes);

 private:
  struct Registry;
  // The outputs that have files open in this process. The child of a fork starts with none.
  static Registry& OpenOutputs();

  // Lets go of a file that came through a fork, which is the parent's to write, close or remove.
  void AbandonParentsFile();
  void Finish();

  std::string path_;
  std::unique_ptr<Hdf5File> file_;  // From the first rows on.
  Registry* registry_ = nullptr;    // Of the process that made the file.
  bool is_whole_ = false;
};

}  // namespace doppio
