#include "python_layer.h"

namespace doppio::python {
namespace {

class PythonLayer : public caffe::Layer<float> {
 public:
  explicit PythonLayer(const caffe::LayerParameter& param) : Layer(param) {}
  ~PythonLayer() override {
    const WithGil gil;
    if (gil.python_has_ended()) {
      for (nb::object* object : {&self_, &bottom_, &top_}) object->release();
      return;
    }
    for (const nb::object* blobs : {&bottom_, &top_}) {
      if (blobs->is_valid())
        for (const nb::handle blob : *blobs) nb::inst_ptr<Held<Blob>>(blob)->object = nullptr;
    }
    self_ = bottom_ = top_ = {};
  }

  const nb::object& self() const { return self_; }

  void UseStateLock(const void* state_lock) const {
    for (const nb::object& blobs : {bottom_, top_, nb::object(self_.attr("blobs"))}) {
      for (const nb::handle blob : blobs) nb::cast<Held<Blob>&>(blob).state_lock = state_lock;
    }
  }

  void LayerSetUp(const Blobs& bottom, const Blobs& top) override {
    const WithGil gil;
    bottom_ = Borrow(bottom);
    top_ = Borrow(top);
    vector<Held<Blob>> given;
    for (const auto& blob : blobs_) given.push_back({.object = blob});
    const caffe::PythonParameter& param = layer_param_.python_param();
    self_ = nb::module_::import_("caffe.layer")
                .attr("create")(param.module(), param.layer(), param.param_str(),
                                static_cast<int>(phase_), given,
                                nb::cast(layer_param_, nb::rv_policy::copy));
    Call("setup", bottom_, top_);
    Call("reshape", bottom_, top_);
    blobs_.clear();
    for (const nb::handle blob : self_.attr("blobs"))
      blobs_.push_back(nb::cast<Held<Blob>>(blob).object);
    just_reshaped_ = true;
  }

  void Reshape(const Blobs& /*bottom*/, const Blobs& /*top*/) override {
    if (!std::exchange(just_reshaped_, false)) Call("reshape", bottom_, top_);
  }

 protected:
  void Forward_cpu(const Blobs& /*bottom*/, const Blobs& /*top*/) override {
    Call("forward", bottom_, top_);
  }
  void Backward_cpu(const Blobs& /*top*/, const vector<bool>& propagate_down,
                    const Blobs& /*bottom*/) override {
    Call("backward", top_, propagate_down, bottom_);
  }

 private:
  // The net owns these blobs, and the destructor takes them back.
  static nb::object Borrow(const Blobs& blobs) {
    vector<Held<Blob>> borrowed;
    for (Blob* blob : blobs) borrowed.push_back({.object = {blob, [](Blob*) {}}});
    return nb::tuple(nb::cast(std::move(borrowed)));
  }

  template <class... Arguments>
  void Call(const char* method, const Arguments&... arguments) {
    const WithGil gil;
    CallPython(self_.attr(method), nb::make_tuple(arguments...));
  }

  nb::object self_, bottom_, top_;
  bool just_reshaped_ = false;  // A layer may add its blobs in setup() or in the first reshape().
};

}  // namespace

shared_ptr<caffe::Layer<float>> NewPythonLayer(const caffe::LayerParameter& param) {
  const WithGil gil;
  const nb::object is_built_in = nb::module_::import_("caffe.layer").attr("is_built_in");
  if (nb::cast<bool>(is_built_in(param.python_param().module()))) return nullptr;
  return std::make_shared<PythonLayer>(param);
}

void ShareStateLockWithLayers(const Held<Net>& net) {
  for (const auto& layer : net.Get().layers()) {
    if (const auto* python = dynamic_cast<const PythonLayer*>(layer.get()))
      python->UseStateLock(net.state_lock);
  }
}

const nb::object* PythonObjectOf(const caffe::Layer<float>& layer) {
  const auto* python = dynamic_cast<const PythonLayer*>(&layer);
  return python != nullptr ? &python->self() : nullptr;
}

}  // namespace doppio::python
