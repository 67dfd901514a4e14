#include "gil.h"

#include <chrono>
#include <functional>
#include <thread>

namespace doppio::python {
namespace {

thread_local PyThreadState* released_state = nullptr;

// While Python shuts down, it ends any daemon thread that wants the GIL by unwinding its stack,
// which aborts in C++. Such a thread sleeps here instead, until the process ends.
PyObject* SleepIfEnded(const std::function<PyObject*()>& call) {
  struct Sleeper {
    bool has_returned = false;
    ~Sleeper() {
      if (has_returned) return;
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } sleeper;
  PyObject* result = call();
  sleeper.has_returned = true;
  return result;
}

// Through a pointer, so that it is never inlined into a destructor, where nothing unwinds.
auto* volatile sleep_if_ended = SleepIfEnded;

void Restore() {
  sleep_if_ended([]() -> PyObject* {
    PyEval_RestoreThread(std::exchange(released_state, nullptr));
    return nullptr;
  });
}

}  // namespace

WithoutGil::WithoutGil() { released_state = PyEval_SaveThread(); }

WithoutGil::~WithoutGil() { Restore(); }

WithGil::WithGil() {
  if (released_state != nullptr) {
    Restore();
  } else {
    acquired_.emplace();
  }
}

WithGil::~WithGil() {
  if (!acquired_) released_state = PyEval_SaveThread();
}

nb::object CallPython(nb::handle function, const nb::tuple& arguments) {
  PyObject* result =
      sleep_if_ended([&] { return PyObject_CallObject(function.ptr(), arguments.ptr()); });
  if (result == nullptr) nb::raise_python_error();
  return nb::steal(result);
}

Callback::Callback(nb::object function)
    : function_(new nb::object(std::move(function)), [](nb::object* object) {
        const WithGil gil;
        if (gil.python_has_ended()) object->release();
        delete object;
      }) {}

}  // namespace doppio::python
