// The module that links MPI.
#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <algorithm>

#include "core/error.h"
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

  // Finalizing waits for the others. A rank that fails just exits, and mpirun then ends them all.
  ~MpiGroup() override {
    if (std::uncaught_exceptions() == 0) MPI_Finalize();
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
  Check(MPI_Comm_size(machine, &world.local_count));
  Check(MPI_Comm_free(&machine));
}
