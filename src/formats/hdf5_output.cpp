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

Hdf5Output::Registry& Hdf5Output::OpenOutputs() {
  static auto* registry = new Registry;
  const auto finish_all = [] {
    const std::lock_guard lock(registry->mutex);
    for (Hdf5Output* output : registry->outputs) output->Finish();
  };
  static const bool kHasHandlers =
      std::atexit(finish_all) == 0 && AtFork(nullptr, nullptr, [] { registry = new Registry; });
  Require(kHasHandlers, "there is no memory for the handlers of exit and fork");
  return *registry;
}

Hdf5Output::Hdf5Output(std::string path) : path_(std::move(path)) {
  CreateHdf5(path_);  // Fails now if it cannot be written.
  path_ = std::filesystem::absolute(path_).string();
}

Hdf5Output::~Hdf5Output() {
  AbandonParentsFile();
  if (!file_) return;
  const std::lock_guard lock(registry_->mutex);
  registry_->outputs.erase(this);
  if (std::uncaught_exceptions() == 0) Finish();
}

void Hdf5Output::AbandonParentsFile() {
  if (file_ && registry_ != &OpenOutputs()) std::ignore = file_.release();
}

void Hdf5Output::Append(const std::vector<const float*>& values, std::vector<Shape> shapes) {
  AbandonParentsFile();
  registry_ = &OpenOutputs();
  const std::lock_guard lock(registry_->mutex);
  is_whole_ = false;
  const bool is_first = file_ == nullptr;
  if (is_first) file_ = CreateHdf5(path_);
  registry_->outputs.insert(this);
  for (size_t i = 0; i < values.size(); ++i) {
    if (shapes[i].rank() < 4) shapes[i].resize(4, 1);
    file_->Append(i == 0 ? "data" : "label", shapes[i], values[i]);
  }
  if (is_first && IsForkedChild()) file_->Publish();
  is_whole_ = true;
}

void Hdf5Output::Finish() try {
  if (std::exchange(is_whole_, false)) file_->Finish();
} catch (const std::exception& error) {
  LOG(ERROR) << error.what();
}

}  // namespace doppio
