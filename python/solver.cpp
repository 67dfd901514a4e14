// Solvers.
#include <chrono>
#include <list>

#include "caffe/util/net_call.hpp"
#include "held.h"

namespace doppio::python {
namespace {

// A signal's exception, such as Ctrl-C's, stops training as SIGINT stops `caffe train`, and is
// raised after that.
template <class Work>
void Interruptible(const Held<Solver>& self, Work work) {
  // Taking the GIL from a busy thread costs Python's switch interval of 5 ms.
  constexpr std::chrono::milliseconds kBetweenLooks(100);
  std::exception_ptr raised;
  auto looked = std::chrono::steady_clock::now();
  const auto look = [&] {
    if (const auto now = std::chrono::steady_clock::now(); now - looked > kBetweenLooks) {
      looked = now;
      const WithGil gil;
      if (PyErr_CheckSignals() != 0) raised = std::make_exception_ptr(nb::python_error());
    }
    return raised ? caffe::SolverAction::STOP : caffe::SolverAction::NONE;
  };
  self.Run([&](Solver& solver) {
    const caffe::NetCall call(*solver.net());
    const std::unique_ptr<Solver, void (*)(Solver*)> forget_look(
        &solver, [](Solver* ended) { ended->SetActionFunction(nullptr); });
    solver.SetActionFunction(std::ref(look));
    work(solver);
  });
  if (raised) std::rethrow_exception(raised);
}

// The deleter of a solver, which keeps its callbacks for as long as that lives.
struct Callbacks {
  struct Pair final : Solver::Callback {
    std::function<void()> start, gradients_ready;
    void on_start() override { start(); }
    void on_gradients_ready() override { gradients_ready(); }
  };
  void operator()(const Solver* solver) const { delete solver; }
  std::list<Pair> pairs;
};

}  // namespace

void BindSolver(nb::module_& module) {
  using Self = const Held<Solver>&;
  nb::class_<Held<Solver>>(module, "NativeSolver")
      .def(nb::new_([](const string& file, const string& type) {
        const shared_ptr<Solver> solver = Construct([&] {
          const auto edit = [&](caffe::SolverParameter& param) {
            if (!type.empty()) param.set_type(type);
          };
          return shared_ptr<Solver>(new Solver(file, edit), Callbacks());
        });
        return Held<Solver>{nullptr, solver, caffe::NetCall::StateLockOf(*solver->net())};
      }))
      .def("net", [](Self self) { return HoldNet(self.Get().net(), self.object); })
      .def("test_nets",
           [](Self self) {
             vector<Held<Net>> nets;
             for (const auto& net : self.Get().test_nets())
               nets.push_back(HoldNet(net, self.object));
             return nets;
           })
      .def("iter", Getter(&Solver::iter))
      .def("type", Getter(&Solver::type))
      .def("param", [](Self self) { return Bytes(self.Get().param().SerializeAsString()); })
      .def("step",
           [](Self self, int iterations) {
             Interruptible(self, [&](Solver& solver) { solver.Step(iterations); });
           })
      .def("solve", [](Self self) { Interruptible(self, [](Solver& solver) { solver.Solve(); }); })
      .def("apply_update", Method(&Solver::ApplyUpdate))
      .def("rate", [](Self self) { return self.Run(&Solver::GetLearningRate); })
      .def("set_base_lr", Method(&Solver::set_base_lr))
      .def("restore", Method(&Solver::Restore))
      .def("snapshot", Method(&Solver::Snapshot))
      .def("join",
           [](Self self, int rank, int count, const nb::bytes& id) {
             self.Run(&Solver::Join, caffe::Ranks(rank, count, {id.c_str(), id.size()}));
           })
      .def("add_callback", [](Self self, nb::object start, nb::object ready) {
        const python::Callback on_start(std::move(start)), on_ready(std::move(ready));
        self.Run([&](Solver& solver) {
          auto& pair = std::get_deleter<Callbacks>(self.object)->pairs.emplace_back();
          pair.start = on_start;
          pair.gradients_ready = on_ready;
          solver.add_callback(&pair);
        });
      });
}

}  // namespace doppio::python
