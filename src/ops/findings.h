// What `caffe doctor` asks of the engines and the modules.
#pragma once

#include <string>
#include <vector>

#include "core/os.h"

namespace doppio {

// A line of the report.
struct Finding {
  std::string subject, text;
  std::string problem;  // With its fix. Empty if all is well.
};

struct GpuFindings {
  std::vector<Finding> lines;
  std::vector<int> usable;  // The GPUs that this build has code for.
};

// The engines define these.
GpuFindings ExamineGpus();  // Or else why the GPU module does not load.
std::vector<std::string> GpuEngineNames();
const char* CpuInstructions();  // The set that the cpu engine chooses here, such as "AVX2".

// Versions are 10000 major + 100 minor + patch, and a later minor one serves as well. `text` is any
// string of the library's own: a function's address may be that of a stub in the caller.
inline Finding LibraryFinding(const std::string& name, size_t built, size_t loaded,
                              const char* text) {
  const auto dotted = [](size_t v) { return Str(v / 10000, ".", v / 100 % 100, ".", v % 100); };
  const std::string file = LibraryOf(text);
  Finding finding{
      name, Str("built against ", dotted(built), ", loaded ", dotted(loaded), " from ", file)};
  if (loaded / 10000 != built / 10000 || loaded / 100 < built / 100) {
    finding.problem =
        Str(name, " ", dotted(loaded), " cannot stand in for ", dotted(built),
            "; take the folder of ", file, " off LD_LIBRARY_PATH, or build against it");
  }
  return finding;
}

}  // namespace doppio

extern "C" void DoppioExamineNccl(doppio::Finding& finding);
