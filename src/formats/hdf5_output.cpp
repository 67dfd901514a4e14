#include "formats/hdf5_output.h"

#include <glog/logging.h>

#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <set>
#include <tuple>
#include <utility>

#include "core/os.h"

namespace doppio {

struct Hdf5Output::Registry {
  std::mutex mutex;  // Also guards the outputs' files.
  std::set<Hdf5Output*> outputs;
};

Hdf5Output::Registry& Hdf5Output::AllOutputs() {
  static Registry& registry = *[] {
    const auto finish_all = [] {
      const std::lock_guard lock(AllOutputs().mutex);
      for (Hdf5Output* output : AllOutputs().outputs) output->Finish();
    };
    // The parent's files are not the child's to write, close or remove.
    const auto abandon_all = [] {
      for (Hdf5Output* output : AllOutputs().outputs) std::ignore = output->file_.release();
      AllOutputs().mutex.unlock();
    };
    Require(
        std::atexit(finish_all) == 0 && AtFork([] { AllOutputs().mutex.lock(); },
                                               [] { AllOutputs().mutex.unlock(); }, abandon_all),
        "there is no memory for the handlers of exit and fork");
    return new Registry;
  }();
  return registry;
}

Hdf5Output::Hdf5Output(std::string path) : path_(std::move(path)) {
  CreateHdf5(path_);  // Fails now if it cannot be written.
  path_ = std::filesystem::absolute(path_).string();
  const std::lock_guard lock(AllOutputs().mutex);
  AllOutputs().outputs.insert(this);
}

Hdf5Output::~Hdf5Output() {
  const std::lock_guard lock(AllOutputs().mutex);
  AllOutputs().outputs.erase(this);
  if (std::uncaught_exceptions() == 0) Finish();
}

void Hdf5Output::Append(const std::vector<const float*>& values, std::vector<Shape> shapes) {
  const std::lock_guard lock(AllOutputs().mutex);
  is_whole_ = false;
  const bool is_first = file_ == nullptr;
  if (is_first) file_ = CreateHdf5(path_);
  for (size_t i = 0; i < values.size(); ++i) {
    if (shapes[i].rank() < 4) shapes[i].resize(4, 1);
    file_->Append(i == 0 ? "data" : "label", shapes[i], values[i]);
  }
  if (is_first && IsForkedChild()) file_->Publish();
  is_whole_ = true;
}

void Hdf5Output::Finish() try {
  if (file_ && std::exchange(is_whole_, false)) file_->Finish();
} catch (const std::exception& error) {
  LOG(ERROR) << error.what();
}

}  // namespace doppio
