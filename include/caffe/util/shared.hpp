// The pointers that Doppio hands out. They are std::shared_ptr, and also convert to and from the
// boost::shared_ptr that Caffe used. Boost is included if it is installed, unless CAFFE_LEAN.
#pragma once

#include <memory>
#include <vector>

#if !defined(CAFFE_LEAN) && __has_include(<boost/shared_ptr.hpp>)
#include <boost/lexical_cast.hpp>
#include <boost/pointer_cast.hpp>
#include <boost/shared_ptr.hpp>
#endif

namespace boost {
template <class T>
class shared_ptr;
}

// NOLINTBEGIN(google-explicit-constructor)
namespace caffe {

template <class T>
struct Shared : std::shared_ptr<T> {
  using std::shared_ptr<T>::shared_ptr;
  Shared() = default;
  Shared(std::shared_ptr<T> from) : std::shared_ptr<T>(std::move(from)) {}
  template <class U>
  Shared(boost::shared_ptr<U> from) : std::shared_ptr<T>(from.get(), [from](T*) {}) {}
  template <class U>
  operator boost::shared_ptr<U>() const {
    const std::shared_ptr<T> kept = *this;
    return kept ? boost::shared_ptr<U>(kept.get(), [kept](U*) {}) : boost::shared_ptr<U>();
  }
};

// Shared adds no data to its base, so an element can be seen as one.
template <class T>
struct SharedVector : std::vector<std::shared_ptr<T>> {
  using Base = std::vector<std::shared_ptr<T>>;
  using Base::operator=;
  Shared<T>& operator[](size_t i) { return static_cast<Shared<T>&>(Base::at(i)); }
  const Shared<T>& operator[](size_t i) const { return static_cast<const Shared<T>&>(Base::at(i)); }
  operator std::vector<boost::shared_ptr<T>>() const {
    std::vector<boost::shared_ptr<T>> copy(this->size());
    for (size_t i = 0; i < copy.size(); ++i) copy[i] = (*this)[i];
    return copy;
  }
};

}  // namespace caffe
// NOLINTEND(google-explicit-constructor)

namespace boost {
template <class T, class U>
caffe::Shared<T> static_pointer_cast(const caffe::Shared<U>& from) {
  return std::static_pointer_cast<T>(from);
}
template <class T, class U>
caffe::Shared<T> dynamic_pointer_cast(const caffe::Shared<U>& from) {
  return std::dynamic_pointer_cast<T>(from);
}
}  // namespace boost
