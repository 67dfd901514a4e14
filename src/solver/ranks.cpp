#include "solver/ranks.h"

#include <array>
#include <cstdlib>

#include "caffe/parallel.hpp"
#include "core/os.h"
#include "core/threads.h"
#include "net/model.h"
#include "ops/nccl_group.h"

namespace doppio {
namespace {

template <class Function>
Function* Nccl(const char* name) {
  return LoadOptional<Function>("doppio_nccl", name,
                                "training on several GPUs, with libnccl.so.2 on the library path,",
                                "USE_NCCL");
}

void LimitThreads(int cores) { SetThreadCount(std::min(cores, ThreadCount())); }

struct Launcher {
  const char* name;
  const char* count_variable;  // Of the environment. It gives the number of processes.
  const char* advice;
};

// One may run inside a later one, as mpirun does inside a Slurm step, so the first found counts.
// sbatch sets SLURM_NTASKS for a script's lone process too, but only srun sets a step's count.
constexpr Launcher kLaunchers[] = {
    {"mpirun", "OMPI_COMM_WORLD_SIZE", "use the mpirun of the Open MPI that Doppio was built with"},
    {"MPICH's launcher or srun", "PMI_SIZE", "use Open MPI's mpirun, or srun --mpi=pmix"},
    {"srun", "SLURM_STEP_NUM_TASKS", "use srun --mpi=pmix, or Open MPI's mpirun"},
};

const Launcher* FindLauncher() {
  for (const Launcher& launcher : kLaunchers) {
    if (std::getenv(launcher.count_variable) != nullptr) return &launcher;
  }
  return nullptr;
}

}  // namespace

void Broadcast(Group& group, Storage& storage, int from_rank) {
  void* memory =
      group.rank == from_rank ? storage.Modify(group.device) : storage.Overwrite(group.device);
  group.Broadcast(memory, storage.bytes(), from_rank);
}

void RequireSameRun(const Model& model, int iteration, const std::string& snapshot_prefix) {
  Group& group = *model.group;
  int64_t weights = 0;
  for (const Learnable& learnable : model.learnables) weights += learnable.blob->count();
  const std::array<int64_t, 2> own{iteration, weights}, first = FromFirstRank(group, own);
  Require(own == first, "rank ", group.rank, " is at iteration ", own[0], " with ", own[1],
          " weights, but the first is at ", first[0], " with ", first[1],
          "; give all the same files");
  const size_t prefix = std::hash<std::string>()(snapshot_prefix);
  Require(prefix == FromFirstRank(group, prefix), "rank ", group.rank, " has the snapshot_prefix ",
          Quoted(snapshot_prefix),
          " and the first has another, but ranks train one net together; give all the same solver, "
          "or launch separate runs one by one");
}

void SetIfAnyRankHas(Group& group, bool& first, bool& second) {
  const std::array<float, 2> own{first ? 1.0F : 0.0F, second ? 1.0F : 0.0F};
  group.flags.Assign(own.data(), sizeof own, group.device);
  auto* flags = static_cast<float*>(group.flags.Modify(group.device));
  const Group::Term term{flags, flags, own.size()};
  group.Sum({&term, 1}, nullptr);
  const auto* sums = static_cast<const float*>(group.flags.Read(nullptr));
  group.RequireIntact();
  first = sums[0] > 0;
  second = sums[1] > 0;
}

}  // namespace doppio

namespace caffe {

Ranks::Ranks() {
  const doppio::Launcher* launcher = doppio::FindLauncher();
  const int64_t count =
      launcher != nullptr ? std::strtol(std::getenv(launcher->count_variable), nullptr, 10) : 1;
  if (count <= 1) return;
  // Open MPI finds the other processes through PMIx. Without it, each would be a world of its own.
  doppio::Require(
      std::getenv("PMIX_RANK") != nullptr, launcher->name, " started ", count,
      " processes in a way that Doppio cannot join, and each would train alone over the "
      "same snapshots; ",
      launcher->advice, ". If this process is meant to train alone, set ", launcher->count_variable,
      "=1");
  doppio::MpiWorld world;
  doppio::LoadOptional<decltype(DoppioStartMpi)>("doppio_mpi", "DoppioStartMpi",
                                                 "training under mpirun or srun", "USE_MPI")(world);
  doppio::Require(world.group->size == count, launcher->name, " started ", count,
                  " processes, but MPI joins ", world.group->size, " of them; ", launcher->advice);
  mpi_ = world.group;
  rank_ = mpi_->rank;
  count_ = mpi_->size;
  local_rank_ = world.local_rank;
  doppio::LimitThreads(world.cores);
}

Ranks::Ranks(int rank, int count, string id)
    : rank_(rank), count_(count), local_rank_(rank), id_(std::move(id)) {
  doppio::Require(0 <= rank && rank < count, "there is no rank ", rank, " among ", count,
                  ", numbered from 0");
  doppio::LimitThreads(doppio::UsableCores(count, count));
}

string Ranks::NewId() {
  string id;
  doppio::Nccl<decltype(DoppioNewNcclId)>("DoppioNewNcclId")(id);
  return id;
}

bool Ranks::HasNccl() try {
  return doppio::Nccl<decltype(DoppioNewNcclId)>("DoppioNewNcclId") != nullptr;
} catch (const Error&) {
  return false;
}

shared_ptr<doppio::Group> Ranks::Connect() const {
  if (!mpi_ && id_.empty()) return nullptr;
  const bool on_gpu = Caffe::mode() == Caffe::GPU;
  if (mpi_ && !on_gpu) return mpi_;
  doppio::Require(on_gpu,
                  "NCCL joins GPUs, and this process uses the CPU; choose a GPU, or use mpirun");
  doppio::Device* device = Caffe::device_memory();
  string id = id_;
  if (mpi_) {
    if (rank_ == 0) id = NewId();
    id.resize(doppio::FromFirstRank(*mpi_, id.size()));
    mpi_->Broadcast(id.data(), id.size(), 0);
  }
  shared_ptr<doppio::Group> group(doppio::Nccl<decltype(DoppioJoinNccl)>("DoppioJoinNccl")(
      Caffe::current_device(), rank_, count_, id));
  group->device = device;
  return group;
}

}  // namespace caffe
