// Compiled without RTTI, which many builds of LevelDB lack for the class that this one extends.
#include <leveldb/env.h>

namespace doppio {
namespace {

// LevelDB truncates whatever has the name of a file that it makes. Through a link, that would be a
// table which a writer has begun since it last updated its manifest.
class ReplacingEnv final : public leveldb::EnvWrapper {
 public:
  ReplacingEnv() : EnvWrapper(Default()) {}

  leveldb::Status NewWritableFile(const std::string& path, leveldb::WritableFile** file) override {
    leveldb::Status removed = target()->RemoveFile(path);
    if (!removed.ok() && FileExists(path)) return removed;
    return target()->NewWritableFile(path, file);
  }
};

}  // namespace

leveldb::Env* EnvThatReplacesLinks() {
  static auto* const kEnv = new ReplacingEnv;  // Outlives threads that still read ahead.
  return kEnv;
}

}  // namespace doppio
