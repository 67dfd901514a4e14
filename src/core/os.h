// Everything that depends on the operating system. os_linux.cpp and os_windows.cpp define it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/error.h"

namespace doppio {

// A function of the module lib<module> in libcaffe's own folder, which then stays loaded.
// Fails with the loader's reason.
void* LoadFunction(const std::string& module, const char* name);

// The same for a module that the build flag `flag` can leave out, and that `file` needs.
template <class Function>
Function* LoadOptional(const char* module, const char* name, const std::string& file,
                       const char* flag) {
  try {
    return reinterpret_cast<Function*>(LoadFunction(module, name));
  } catch (const caffe::Error& error) {
    Fail(file, " needs a build with ", flag, "=1 (", error.what(), ")");
  }
}

// Loads a shared library for good. A bare name is a file of the working directory.
void LoadSharedLibrary(const std::string& path);

// The real path of the loaded library or program that holds a function or variable.
std::string LibraryOf(const void* address);

// The cores and bytes that this process may use, within its affinity, rlimits and cgroup.
// `in_cgroup` processes share the cgroup's quota equally, and `on_same_cores` share the affinity.
int UsableCores(int in_cgroup = 1, int on_same_cores = 1);
int64_t UsableMemory();

// The lowest core of this process's affinity, which tells apart processes bound to different cores.
int FirstAllowedCore();

// The core that runs the calling thread now, or -1.
int CurrentCore();
// Moves the calling thread to another core, if it may use one, without binding it there.
void LeaveCurrentCore();

// Asks the system to let this process use AMX's registers, which make its signal frames larger.
bool AllowTileRegisters();

// Has every later fork make these calls, any of which may be null. False if there is no room.
bool AtFork(void (*before)(), void (*in_parent)(), void (*in_child)());
// Whether this process came from a fork with no exec since. Such a one seldom runs destructors.
bool IsForkedChild();

// Null if there is no memory. Large blocks get huge pages where the system grants them.
void* AllocateAligned(size_t bytes, size_t alignment);
void FreeAligned(void* memory);

enum class Signal : uint8_t { kInterrupt, kHangUp, kTerminate, kBrokenPipe };

// From now on the signal does not end the process, but is kept for TakeSignal.
void CatchSignal(Signal signal);

// Whether the signal has come since the last call. Cheap enough for every iteration.
bool TakeSignal(Signal signal);

// Waits until a file's bytes, or a folder's names, are on the disk. False, with errno, if not.
bool SyncToDisk(const std::string& path);

// Reserves a name in a folder for this process, until the result is destroyed or the process ends.
// Null if another process has it. No file is made, and where locks are not supported all succeed.
std::shared_ptr<const void> LockName(const std::string& path);

// Points `bytes` at a file's own, for as long as the result lives.
std::shared_ptr<const void> MapFile(const std::string& path, std::string_view& bytes);

}  // namespace doppio
