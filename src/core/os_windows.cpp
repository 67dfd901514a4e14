// Narrow strings are UTF-8 here too, by the manifest that cmake/windows.rc gives every program.
#include <malloc.h>
#include <windows.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <system_error>

#include "core/os.h"

namespace doppio {
namespace {

namespace fs = std::filesystem;

std::array<std::atomic<bool>, 4> wanted, caught;  // In the order of Signal.

// What the library needs is looked for beside it first.
HMODULE Load(fs::path path) {
  HMODULE library =
      LoadLibraryExW(path.make_preferred().c_str(), nullptr, LOAD_WITH_ALTERED_SEARCH_PATH);
  if (library != nullptr) return library;
  const std::string reason = std::system_category().message(static_cast<int>(GetLastError()));
  Fail("cannot load ", path.string(), " or a DLL that it needs: ", reason);
}

// None if the process spans several groups of processors.
DWORD_PTR AllowedCores() {
  DWORD_PTR allowed = 0, all = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  return allowed;
}

// Ctrl-Break stands for SIGHUP, and closing the window for SIGTERM.
BOOL WINAPI OnConsoleEvent(DWORD event) {
  const Signal signal = event == CTRL_C_EVENT       ? Signal::kInterrupt
                        : event == CTRL_BREAK_EVENT ? Signal::kHangUp
                                                    : Signal::kTerminate;
  if (!wanted.at(static_cast<size_t>(signal))) return FALSE;
  caught.at(static_cast<size_t>(signal)) = true;
  if (signal == Signal::kTerminate) Sleep(INFINITE);  // Returning would end the process at once.
  return TRUE;
}

}  // namespace

void* LoadFunction(const std::string& module, const char* name) {
  const fs::path path = fs::path(LibraryOf(&caught)).replace_filename("lib" + module + ".dll");
  const FARPROC function = GetProcAddress(Load(path), name);
  if (function == nullptr) Fail(path.string(), " has no ", name);
  return reinterpret_cast<void*>(function);
}

void LoadSharedLibrary(const std::string& path) { Load(fs::absolute(path)); }

std::string LibraryOf(const void* address) {
  HMODULE library = nullptr;
  std::wstring name(UNICODE_STRING_MAX_CHARS, L'\0');
  Require(GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                             static_cast<LPCWSTR>(address), &library) != 0,
          "cannot find a loaded library's path");
  name.resize(GetModuleFileNameW(library, name.data(), static_cast<DWORD>(name.size())));
  return fs::path(name).string();
}

int UsableCores(int /*in_cgroup*/, int on_same_cores) {
  const DWORD_PTR allowed = AllowedCores();
  const int cores = allowed != 0 ? std::popcount(allowed)
                                 : static_cast<int>(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
  return std::max(cores / on_same_cores, 1);
}

int FirstAllowedCore() { return std::countr_zero(AllowedCores()); }

int64_t UsableMemory() {
  MEMORYSTATUSEX status{.dwLength = sizeof(MEMORYSTATUSEX)};
  Require(GlobalMemoryStatusEx(&status) != 0, "cannot measure the memory");
  return static_cast<int64_t>(status.ullTotalPhys);
}

// Threads stay where Windows puts them, and it has no fork.
int CurrentCore() { return -1; }
void LeaveCurrentCore() {}
// Windows 11 grants them at their first use, and Windows 10 lacks the feature.
bool AllowTileRegisters() {
  constexpr int kTileData = 18;
  return (GetEnabledXStateFeatures() >> kTileData) % 2 != 0;
}

bool AtFork(void (* /*before*/)(), void (* /*in_parent*/)(), void (* /*in_child*/)()) {
  return true;
}

bool IsForkedChild() { return false; }

void* AllocateAligned(size_t bytes, size_t alignment) { return _aligned_malloc(bytes, alignment); }
void FreeAligned(void* memory) { _aligned_free(memory); }

void CatchSignal(Signal signal) {
  static const bool kHandled = SetConsoleCtrlHandler(OnConsoleEvent, TRUE) != 0;
  Require(kHandled, "cannot catch Ctrl-C");
  wanted.at(static_cast<size_t>(signal)) = true;
}

bool TakeSignal(Signal signal) { return caught.at(static_cast<size_t>(signal)).exchange(false); }

bool SyncToDisk(const std::string& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return true;  // NTFS journals its names.
  HANDLE file = CreateFileW(fs::path(path).c_str(), GENERIC_WRITE,
                            FILE_SHARE_READ | FILE_SHARE_WRITE, nullptr, OPEN_EXISTING, 0, nullptr);
  errno = file == INVALID_HANDLE_VALUE ? EACCES : EIO;
  if (file == INVALID_HANDLE_VALUE) return false;
  const bool synced = FlushFileBuffers(file) != 0;
  return CloseHandle(file) != 0 && synced;
}

// A named event exists while any handle to it is open. A second one tells whether it is ours.
std::shared_ptr<const void> LockName(const std::string& path) {
  std::error_code ignored;
  const std::string name =
      Str("Global\\doppio-", fs::hash_value(fs::weakly_canonical(fs::absolute(path), ignored)));
  const auto events = std::make_shared<std::vector<std::shared_ptr<void>>>();
  const auto existed = [&](const std::string& event) {
    HANDLE handle = CreateEventA(nullptr, FALSE, FALSE, event.c_str());
    const DWORD status = GetLastError();
    if (handle != nullptr) events->emplace_back(handle, CloseHandle);
    return status == ERROR_ALREADY_EXISTS || status == ERROR_ACCESS_DENIED;
  };
  const bool is_ours = existed(Str(name, "-", GetCurrentProcessId()));
  return existed(name) && !is_ours ? nullptr : events;
}

std::shared_ptr<const void> MapFile(const std::string& path, std::string_view& bytes) {
  const std::shared_ptr<void> file(
      CreateFileW(fs::path(path).c_str(), GENERIC_READ,
                  FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, nullptr, OPEN_EXISTING, 0,
                  nullptr),
      CloseHandle);
  LARGE_INTEGER size{};
  const bool opened = file.get() != INVALID_HANDLE_VALUE && GetFileSizeEx(file.get(), &size) != 0;
  if (opened && size.QuadPart == 0) return nullptr;
  const std::shared_ptr<void> mapping(
      opened ? CreateFileMappingW(file.get(), nullptr, PAGE_READONLY, 0, 0, nullptr) : nullptr,
      CloseHandle);
  const void* memory = mapping ? MapViewOfFile(mapping.get(), FILE_MAP_READ, 0, 0, 0) : nullptr;
  const auto error = static_cast<int>(GetLastError());
  Require(memory != nullptr, "cannot read ", Quoted(path), ": ",
          std::system_category().message(error));
  bytes = {static_cast<const char*>(memory), static_cast<size_t>(size.QuadPart)};
  return {memory, UnmapViewOfFile};
}

}  // namespace doppio

#ifdef __MINGW32__
// GCC's runtime frees a thread's thread_local variables before their destructors run (its bug
// 80816). For this DLL's own, this stands in for it, and leaves those few bytes where they are.
struct EmulatedVariable {
  size_t size, alignment;
  uintptr_t slot;  // From 1.
  const void* initial;
};

extern "C" char __data_start__[], __data_end__[];
extern "C" void* __real___emutls_get_address(void* description);

extern "C" void* __wrap___emutls_get_address(void* description) {
  if (description < __data_start__ || description >= __data_end__)
    return __real___emutls_get_address(description);
  auto& [size, alignment, slot, initial] = *static_cast<EmulatedVariable*>(description);
  const std::atomic_ref shared_slot(slot);
  if (uintptr_t none = 0; shared_slot == 0)
    shared_slot.compare_exchange_strong(none, TlsAlloc() + 1);
  void* memory = TlsGetValue(shared_slot - 1);
  if (memory != nullptr) return memory;
  memory = _aligned_malloc(size, alignment);
  if (memory == nullptr || TlsSetValue(shared_slot - 1, memory) == 0) std::abort();
  return initial != nullptr ? std::memcpy(memory, initial, size) : std::memset(memory, 0, size);
}
#endif
