// Python's lock. Doppio computes without it, and holds none of its own while it waits for it.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <utility>

#include "caffe/util/locks.hpp"

namespace doppio::python {

namespace nb = nanobind;

// Lets other Python threads run.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
};

// On any thread, whether it came from Python or not.
class WithGil {
 public:
  WithGil();
  ~WithGil();
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;

  bool python_has_ended() const { return acquired_ && !acquired_->is_valid(); }

 private:
  UserCode user_code_;
  std::optional<nb::gil_scoped_acquire> acquired_;  // Unless the thread is within a WithoutGil.
};

// Calls the user's code. The caller has the GIL.
nb::object CallPython(nb::handle function, const nb::tuple& arguments);

// A function of the user's, which C++ may call, copy and destroy without the GIL.
class Callback {
 public:
  explicit Callback(nb::object function);

  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    const WithGil gil;
    CallPython(*function_, nb::make_tuple(arguments...));
  }

 private:
  std::shared_ptr<nb::object> function_;
};

}  // namespace doppio::python
