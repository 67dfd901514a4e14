// The module that links MPI.
#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "core/error.h"
#include "core/os.h"
#include "solver/ranks.h"

namespace doppio {
namespace {

void Check(int status) {
  if (status == MPI_SUCCESS) return;
  std::string reason(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(status, reason.data(), &length);
  Fail("MPI failed: ", reason.substr(0, length));
}

class MpiGroup final : public Group {
 public:
  MpiGroup() {
    int level = 0;
    Check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level));
    Check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    Check(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
    Check(MPI_Comm_size(MPI_COMM_WORLD, &size));
  }

  // A launcher may kill all ranks once one has exited with a status other than 0, as after SIGTERM,
  // so each waits for the first to finish its files. One that fails cannot wait, and srun would
  // leave the others running, so it ends the job, but only at exit, when it has said why.
  ~MpiGroup() override {
    if (std::uncaught_exceptions() > 0 || MPI_Barrier(MPI_COMM_WORLD) != MPI_SUCCESS) {
      std::atexit([] { MPI_Abort(MPI_COMM_WORLD, 1); });
    } else {
      MPI_Finalize();
    }
  }

  void Sum(std::span<const Term> terms, void* /*stream*/) override {
    for (const auto& [from, to, count] : terms) {
      Check(MPI_Allreduce(from == to ? MPI_IN_PLACE : from, to, static_cast<int>(count), MPI_FLOAT,
                          MPI_SUM, MPI_COMM_WORLD));
    }
  }

  void Broadcast(void* memory, size_t bytes, int from_rank) override {
    constexpr size_t kPiece = 1 << 30;  // MPI counts in ints.
    for (size_t done = 0; done < bytes; done += kPiece) {
      Check(MPI_Bcast(static_cast<char*>(memory) + done,
                      static_cast<int>(std::min(kPiece, bytes - done)), MPI_BYTE, from_rank,
                      MPI_COMM_WORLD));
    }
  }
};

}  // namespace
}  // namespace doppio

extern "C" void DoppioStartMpi(doppio::MpiWorld& world) {
  using doppio::Check;
  int started = 0;
  Check(MPI_Initialized(&started));
  doppio::Require(started == 0, "MPI can be started only once; keep the first Ranks, and copy it");
  world.group = std::make_shared<doppio::MpiGroup>();
  MPI_Comm machine = MPI_COMM_NULL;
  Check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine));
  Check(MPI_Comm_rank(machine, &world.local_rank));
  int local_count = 0;
  Check(MPI_Comm_size(machine, &local_count));
  const int own_core = doppio::FirstAllowedCore();
  std::vector<int> cores(local_count);
  Check(MPI_Allgather(&own_core, 1, MPI_INT, cores.data(), 1, MPI_INT, machine));
  world.cores =
      doppio::UsableCores(local_count, static_cast<int>(std::ranges::count(cores, own_core)));
  Check(MPI_Comm_free(&machine));
}
