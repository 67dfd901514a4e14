// What the files of caffe._caffe share.
#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "caffe/caffe.hpp"
#include "gil.h"

namespace doppio::python {

using caffe::Caffe;
using caffe::Error;
using std::shared_ptr;
using std::string;
using std::vector;
using Blob = caffe::Blob<float>;
using Net = caffe::Net<float>;
using Solver = caffe::Solver<float>;

// What Python holds.
template <class T>
struct Held {
  shared_ptr<void> owner;  // The net of a blob that it may have yet to compute, or a net's solver.
  shared_ptr<T> object;
  const void* state_lock = object.get();

  T& Get() const {
    if (!object) throw Error("this blob was a Python layer's bottom or top, and its net is gone");
    return *object;
  }

  // Calls `work` with the object, between other threads' passes and while Python's threads run.
  template <class Work, class... Arguments>
  auto Run(Work work, Arguments&&... arguments) const {
    T& target = Get();
    const WithoutGil released;
    const StateLock lock(state_lock);
    return std::invoke(work, target, std::forward<Arguments>(arguments)...);
  }
};

template <class T, class Result, class... Arguments>
auto Method(Result (T::*method)(Arguments...)) {
  return [method](const Held<T>& self, Arguments... arguments) {
    return self.Run(method, arguments...);
  };
}

template <class T, class Result, class... Arguments>
auto Getter(Result (T::*getter)(Arguments...) const) {
  return [getter](const Held<T>& self, Arguments... arguments) {
    return (self.Get().*getter)(arguments...);
  };
}

// Makes a net or solver. The lock keeps a fork from finding it half made.
template <class Make>
auto Construct(const Make& make) {
  const WithoutGil released;
  const StateLock lock(&make);
  return make();
}

inline nb::bytes Bytes(const string& text) { return nb::bytes(text.data(), text.size()); }

// Memory of a blob, which an array is to view and keep alive.
struct Lease {
  shared_ptr<float> values;
  vector<int> shape;
};
nb::object NumpyView(Lease lease);

Held<Net> HoldNet(shared_ptr<Net> net, shared_ptr<void> solver = nullptr);

void BindAssemble(nb::module_& module);
void BindBlob(nb::module_& module);
void BindNet(nb::module_& module);
void BindPredictor(nb::module_& module);
void BindSolver(nb::module_& module);

}  // namespace doppio::python
