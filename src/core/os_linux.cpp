#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <random>
#include <set>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "core/inline.h"
#include "core/os.h"

namespace doppio {
namespace {

namespace fs = std::filesystem;

constexpr std::array kSignalNumbers{SIGINT, SIGHUP, SIGTERM, SIGPIPE};  // In Signal's order.
std::array<std::atomic<bool>, NSIG> caught;

// The folders whose limits bind this process: its cgroup of either version, and those above.
std::vector<fs::path> CgroupFolders(const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, names, group; std::getline(groups, id, ':') &&
                                     std::getline(groups, names, ':') &&
                                     std::getline(groups, group);) {
    if (!names.empty() && Str(',', names, ',').find(Str(',', controller, ',')) == std::string::npos)
      continue;
    fs::path folder = fs::path("/sys/fs/cgroup") / names;
    folders.push_back(folder);
    for (const fs::path& part : fs::path(group).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

// The number at `position` in a file, or 0 if there is none, as in "max".
int64_t NumberIn(const fs::path& path, int position = 0) {
  std::ifstream file(path);
  int64_t number = 0;
  for (int i = 0; i <= position; ++i) file >> number;
  return file ? std::max<int64_t>(number, 0) : 0;
}

// The descriptors that hold LockName's locks. A forked child closes its copies, since a worker that
// outlived a killed parent would otherwise keep the names locked.
struct LockedFolders {
  std::mutex mutex;
  std::set<int> descriptors;

  static LockedFolders& Get() {
    static LockedFolders* const kFolders = [] {
      const auto in_child = [] {
        for (const int folder : std::exchange(Get().descriptors, {})) close(folder);
        Get().mutex.unlock();
      };
      Require(
          pthread_atfork([] { Get().mutex.lock(); }, [] { Get().mutex.unlock(); }, in_child) == 0,
          "cannot prepare for a fork");
      return new LockedFolders;  // Never destroyed, since a static object may hold a lock.
    }();
    return *kFolders;
  }
};

// Found while the working directory is still the one that a relative library path starts from.
const fs::path kLibraryFolder = fs::path(LibraryOf(&caught)).parent_path();

}  // namespace

void* LoadFunction(const std::string& module, const char* name) {
  const fs::path path = kLibraryFolder / ("lib" + module + ".so");
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) Fail(dlerror());
  return function;
}

void LoadSharedLibrary(const std::string& path) {
  if (dlopen(fs::absolute(path).c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr)
    Fail("cannot load ", Quoted(path), ": ", dlerror());
}

std::string LibraryOf(const void* address) {
  Dl_info found{};
  Require(dladdr(address, &found) != 0, "cannot find a loaded library's path");
  std::error_code ignored;
  return fs::weakly_canonical(fs::absolute(found.dli_fname, ignored), ignored).string();
}

int UsableCores(int in_cgroup, int on_same_cores) {
  cpu_set_t allowed;
  int64_t cores = std::thread::hardware_concurrency();
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
  cores /= on_same_cores;
  const auto limit = [&](int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) cores = std::min(cores, CeilDiv(quota, period) / in_cgroup);
  };
  for (const fs::path& folder : CgroupFolders("cpu")) {
    limit(NumberIn(folder / "cpu.max"), NumberIn(folder / "cpu.max", 1));
    limit(NumberIn(folder / "cpu.cfs_quota_us"), NumberIn(folder / "cpu.cfs_period_us"));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int64_t UsableMemory() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const auto limit = [&](int64_t most) {
    if (most > 0) bytes = std::min(bytes, most);
  };
  for (const fs::path& folder : CgroupFolders("memory")) {
    limit(NumberIn(folder / "memory.max"));
    limit(NumberIn(folder / "memory.limit_in_bytes"));
  }
  rlimit space{};
  if (getrlimit(RLIMIT_AS, &space) == 0) limit(static_cast<int64_t>(space.rlim_cur));
  return bytes;
}

int FirstAllowedCore() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 0;
  int core = 0;
  while (!CPU_ISSET(core, &allowed)) ++core;
  return core;
}

int CurrentCore() { return sched_getcpu(); }

// A refusal leaves the thread where it is, which is only slower.
void LeaveCurrentCore() {
  cpu_set_t allowed;
  const int core = CurrentCore();
  if (core < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) {
    sched_setaffinity(0, sizeof allowed, &allowed);
  }
}

bool AllowTileRegisters() {
#ifdef SYS_arch_prctl
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool AtFork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  return pthread_atfork(before, in_parent, in_child) == 0;
}

bool IsForkedChild() {
  constexpr uint64_t kForkedWithoutExec = 0x40;  // Among the flags, the ninth field in proc(5).
  std::string line, field;
  std::getline(std::ifstream("/proc/self/stat"), line, '\0');
  std::istringstream fields(line.substr(line.rfind(')') + 1));  // After the second, the name.
  for (int number = 3; number < 9; ++number) fields >> field;
  uint64_t flags = 0;
  return fields >> flags && (flags & kForkedWithoutExec) != 0;
}

// What lies just before each block.
struct Allocation {
  void* start;
  size_t mapped_bytes;  // 0 if it is malloc's.
};

// Large blocks are mapped, since malloc would keep each arena that a growing batch leaves behind.
void* AllocateAligned(size_t bytes, size_t alignment) {
  constexpr size_t kHugePage = size_t{2} << 20;
  const bool is_large = bytes >= kHugePage;
  if (is_large) alignment = kHugePage;
  size_t room = bytes + alignment + sizeof(Allocation);
  if (room < bytes) return nullptr;
  void* start =
      is_large ? mmap(nullptr, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
               : std::malloc(room);
  if (start == MAP_FAILED || start == nullptr) return nullptr;
  const Allocation allocation{start, is_large ? room : 0};
  void* memory = static_cast<Allocation*>(start) + 1;
  std::align(alignment, bytes, memory, room);
  static_cast<Allocation*>(memory)[-1] = allocation;
  // A virtual machine may have to fetch a huge page from its host, at three times the cost of small
  // ones. Under 16 MiB they gain half a percent of a pass, so a block asks for them by its size.
  if (is_large && (bytes >= 8 * kHugePage || bytes % kHugePage == 0))
    madvise(memory, bytes, MADV_HUGEPAGE);  // Only advice, so it may fail.
  return memory;
}

void FreeAligned(void* memory) {
  const auto [start, mapped_bytes] = static_cast<Allocation*>(memory)[-1];
  if (mapped_bytes == 0) return std::free(start);
  munmap(start, mapped_bytes);  // It fails only for a wrong address.
}

void CatchSignal(Signal signal) {
  struct sigaction action {};
  action.sa_handler = [](int number) { caught[number] = true; };
  action.sa_flags = SA_RESTART;
  Require(sigaction(kSignalNumbers.at(static_cast<size_t>(signal)), &action, nullptr) == 0,
          "cannot catch a signal");
}

bool TakeSignal(Signal signal) {
  return caught[kSignalNumbers.at(static_cast<size_t>(signal))].exchange(false);
}

bool SyncToDisk(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  const bool synced = fsync(file) == 0 || errno == EINVAL;  // Some file systems cannot.
  return close(file) == 0 && synced;
}

// A folder takes only read locks, which never conflict. So each name has a range of the folder's
// bytes, and a process locks one byte of its own there and then looks for locks on the rest.
std::shared_ptr<const void> LockName(const std::string& path) {
  LockedFolders& locked = LockedFolders::Get();
  const pid_t process = getpid();
  const fs::path folder = fs::path(path).replace_filename(".");
  const std::shared_ptr<int> descriptor(new int(-1), [&locked, process](const int* opened) {
    const std::scoped_lock guard(locked.mutex);
    if (getpid() == process && locked.descriptors.erase(*opened) > 0) close(*opened);
    delete opened;
  });
  const std::scoped_lock guard(locked.mutex);
  *descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (*descriptor < 0) return descriptor;
  locked.descriptors.insert(*descriptor);

  constexpr off_t kRange = off_t{1} << 31;
  static const off_t kSalt = std::random_device{}();  // Processes in containers have equal ids.
  const off_t first =
      static_cast<off_t>(fs::hash_value(fs::path(path).filename()) % kRange) * kRange;
  const off_t own = first + 1 + (kSalt + process) % (kRange - 2);
  const auto is_taken = [&](off_t begin, off_t end) {
    struct flock range = {
        .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = begin, .l_len = end - begin};
    return fcntl(*descriptor, F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
  };
  struct flock byte = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = own, .l_len = 1};
  if (fcntl(*descriptor, F_OFD_SETLK, &byte) != 0) return descriptor;
  return is_taken(first, own) || is_taken(own + 1, first + kRange) ? nullptr : descriptor;
}

std::shared_ptr<const void> MapFile(const std::string& path, std::string_view& bytes) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const off_t size = file >= 0 ? lseek(file, 0, SEEK_END) : -1;
  void* memory = size >= 0 ? mmap(nullptr, size + 1, PROT_READ, MAP_SHARED, file, 0) : MAP_FAILED;
  const std::error_code error(errno, std::generic_category());
  if (file >= 0) close(file);
  Require(memory != MAP_FAILED, "cannot read ", Quoted(path), ": ", error.message());
  bytes = {static_cast<char*>(memory), static_cast<size_t>(size)};
  return {memory, [size](void* mapped) { munmap(mapped, size + 1); }};  // A mapping is never empty.
}

}  // namespace doppio
