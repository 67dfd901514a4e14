// What the files of caffe._caffe share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <mutex>

#include "caffe/caffe.hpp"

namespace doppio::python {

namespace nb = nanobind;
using caffe::Caffe;
using caffe::Error;
using std::shared_ptr;
using std::string;
using std::vector;
using Blob = caffe::Blob<float>;
using Net = caffe::Net<float>;
using Solver = caffe::Solver<float>;

// What Python holds. A net and its blobs, or a solver and its nets, live as long as any one of
// them is held, and serve one thread at a time.
template <class T>
struct Held {
  shared_ptr<T> object;
  shared_ptr<std::recursive_mutex> mutex = std::make_shared<std::recursive_mutex>();

  template <class Part>
  Held<Part> Hold(const shared_ptr<Part>& part) const {
    return {{object, part.get()}, mutex};
  }

  T& Get() const {
    if (!object) throw Error("this blob was a Python layer's bottom or top, and its net is gone");
    return *object;
  }

  // Calls `work` with the object, while other Python threads run.
  template <class Work, class... Arguments>
  auto Run(Work work, Arguments&&... arguments) const {
    const nb::gil_scoped_release release;
    const std::lock_guard lock(*mutex);
    return std::invoke(work, Get(), std::forward<Arguments>(arguments)...);
  }
};

}  // namespace doppio::python
