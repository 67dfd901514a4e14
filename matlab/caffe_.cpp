// The MEX file behind the +caffe package: result = caffe_('command', arguments...).
// Arrays are single, with Caffe's axes reversed, so that their memory is the same.
#include <mex.h>

#include <algorithm>
#include <any>
#include <functional>

#include "caffe/caffe.hpp"

namespace {

using caffe::Caffe;
using caffe::Error;
using std::shared_ptr;
using std::string;
using std::vector;
using Blob = caffe::Blob<float>;
using Net = caffe::Net<float>;
using Solver = caffe::Solver<float>;

// What MATLAB holds, by numbers that are never used again.
std::map<double, std::any> held;
double last_handle = 0;

class Arguments {
 public:
  Arguments(const mxArray** first, int count) : rest_(first), count_(count) {}

  const mxArray* Next() {
    if (count_-- == 0) throw Error("too few arguments");
    return *rest_++;
  }

  string Text() {
    const std::unique_ptr<char, void (*)(void*)> text(mxArrayToString(Next()), mxFree);
    if (!text) throw Error("expected text in single quotes");
    return text.get();
  }

  vector<int> Integers() {
    const mxArray* array = Next();
    if (!mxIsDouble(array) || mxIsSparse(array)) throw Error("expected numbers");
    const auto* first = static_cast<const double*>(mxGetData(array));
    const double* last = first + mxGetNumberOfElements(array);
    if (!std::all_of(first, last, [](double x) { return std::abs(x) < 2e9 && x == std::floor(x); }))
      throw Error("expected whole numbers");
    return {first, last};
  }

  int Integer() {
    const vector<int> numbers = Integers();
    if (numbers.size() != 1) throw Error("expected one number");
    return numbers[0];
  }

  template <class T>
  shared_ptr<T> Object() {
    const auto found = held.find(Integer());
    auto* object = found != held.end() ? std::any_cast<shared_ptr<T>>(&found->second) : nullptr;
    if (object == nullptr) throw Error("this object no longer exists, after caffe.reset_all");
    return *object;
  }

  // Checks that the next argument is a full array of singles.
  const mxArray* Singles() {
    const mxArray* array = Next();
    if (!mxIsSingle(array) || mxIsComplex(array)) throw Error("expected real, single values");
    return array;
  }

 private:
  const mxArray** rest_;
  int count_;
};

template <class T>
mxArray* Hold(const shared_ptr<T>& object) {
  held[++last_handle] = object;
  return mxCreateDoubleScalar(last_handle);
}

// The part keeps its owner alive.
template <class Owner, class T>
mxArray* Hold(const shared_ptr<Owner>& owner, const shared_ptr<T>& part) {
  return Hold(shared_ptr<T>(owner, part.get()));
}

template <class Items, class Convert>
mxArray* Cells(const Items& items, Convert convert) {
  mxArray* cells = mxCreateCellMatrix(items.size(), 1);
  for (size_t i = 0; i < items.size(); ++i) mxSetCell(cells, i, convert(items[i]));
  return cells;
}

mxArray* Text(const string& text) { return mxCreateString(text.c_str()); }

mxArray* Describe(const shared_ptr<Net>& net) {
  const auto hold = [&](const shared_ptr<Blob>& blob) { return Hold(net, blob); };
  const auto name = [&](int blob) { return Text(net->blob_names()[blob]); };
  const std::pair<const char*, mxArray*> fields[] = {
      {"blob_names", Cells(net->blob_names(), Text)},
      {"layer_names", Cells(net->layer_names(), Text)},
      {"inputs", Cells(net->input_blob_indices(), name)},
      {"outputs", Cells(net->output_blob_indices(), name)},
      {"blobs", Cells(net->blobs(), hold)},
      {"types", Cells(net->layers(), [](const auto& layer) { return Text(layer->type()); })},
      {"params", Cells(net->layers(), [&](const auto& one) { return Cells(one->blobs(), hold); })}};
  mxArray* description = mxCreateStructMatrix(1, 1, 0, nullptr);
  for (const auto& [field, value] : fields)
    mxSetFieldByNumber(description, 0, mxAddField(description, field), value);
  return description;
}

// MATLAB's arrays have at least two axes.
vector<mwSize> SizeOf(const Blob& blob) {
  vector<mwSize> size(blob.shape().rbegin(), blob.shape().rend());
  size.resize(std::max<size_t>(size.size(), 2), 1);
  return size;
}

mxArray* Get(const Blob& blob, Blob::Part part) {
  const vector<mwSize> size = SizeOf(blob);
  mxArray* array = mxCreateNumericArray(size.size(), size.data(), mxSINGLE_CLASS, mxREAL);
  std::copy_n(part == Blob::kData ? blob.cpu_data() : blob.cpu_diff(), blob.count(),
              static_cast<float*>(mxGetData(array)));
  return array;
}

void Set(Blob& blob, Blob::Part part, const mxArray* array) {
  if (std::cmp_not_equal(mxGetNumberOfElements(array), blob.count()))
    throw Error("the array does not fit a blob of shape " + blob.shape_string());
  std::copy_n(static_cast<const float*>(mxGetData(array)), blob.count(), blob.lease(part).get());
}

void WriteMean(const mxArray* array, const string& file) {
  const mwSize axes = mxGetNumberOfDimensions(array);
  const mwSize* size = mxGetDimensions(array);
  if (axes > 3) throw Error("a mean must be width x height x channels");
  Blob blob(1, axes == 3 ? size[2] : 1, size[1], size[0]);
  Set(blob, Blob::kData, array);
  caffe::BlobProto proto;
  blob.ToProto(&proto);
  caffe::WriteProtoToBinaryFile(proto, file);
}

// Commands that give a value; null for any other.
mxArray* Ask(const string& command, Arguments& in) {
  if (command == "net") {
    const string file = in.Text();
    caffe::Phase phase = caffe::TEST;
    if (!caffe::Phase_Parse(in.Text(), &phase)) throw Error("the phase must be 'train' or 'test'");
    return Hold(std::make_shared<Net>(file, phase));
  }
  if (command == "describe") return Describe(in.Object<Net>());
  if (command == "solver") return Hold(std::make_shared<Solver>(in.Text()));
  if (command == "nets") {
    const auto solver = in.Object<Solver>();
    vector<shared_ptr<Net>> nets = solver->test_nets();
    nets.insert(nets.begin(), solver->net());
    return Cells(nets, [&](const auto& net) { return Hold(solver, net); });
  }
  if (command == "iter") return mxCreateDoubleScalar(in.Object<Solver>()->iter());
  if (command == "get_data") return Get(*in.Object<Blob>(), Blob::kData);
  if (command == "get_diff") return Get(*in.Object<Blob>(), Blob::kDiff);
  if (command == "shape") {
    const vector<int> shape = in.Object<Blob>()->shape();
    mxArray* row = mxCreateDoubleMatrix(1, shape.size(), mxREAL);
    std::copy(shape.rbegin(), shape.rend(), static_cast<double*>(mxGetData(row)));
    return row;
  }
  if (command == "read_mean") {
    caffe::BlobProto proto;
    caffe::ReadProtoFromBinaryFileOrDie(in.Text(), &proto);
    Blob blob;
    blob.FromProto(proto);
    return Get(blob, Blob::kData);
  }
  return nullptr;
}

// A call's object is evaluated before its arguments, so these read theirs in order.
void Do(const string& command, Arguments& in) {
  if (command == "set_mode_cpu") return Caffe::set_mode(Caffe::CPU);
  if (command == "set_mode_gpu") return Caffe::set_mode(Caffe::GPU);
  if (command == "set_device") return Caffe::SetDevice(in.Integer());
  if (command == "reset_all") return held.clear();
  if (command == "release") return static_cast<void>(held.erase(in.Integer()));
  if (command == "forward") return static_cast<void>(in.Object<Net>()->Forward());
  if (command == "backward") return in.Object<Net>()->Backward();
  if (command == "reshape_net") return in.Object<Net>()->Reshape();
  if (command == "copy_from") return in.Object<Net>()->CopyTrainedLayersFrom(in.Text());
  if (command == "step") return in.Object<Solver>()->Step(in.Integer());
  if (command == "solve") return in.Object<Solver>()->Solve();
  if (command == "restore") return in.Object<Solver>()->Restore(in.Text().c_str());
  if (command == "save") {
    caffe::NetParameter weights;
    in.Object<Net>()->ToProto(&weights);
    return caffe::WriteProtoToBinaryFile(weights, in.Text());
  }
  if (command == "reshape") {
    const auto blob = in.Object<Blob>();
    const vector<int> size = in.Integers();
    return blob->Reshape(vector<int>(size.rbegin(), size.rend()));
  }
  if (command == "set_data" || command == "set_diff") {
    const auto blob = in.Object<Blob>();
    return Set(*blob, command == "set_data" ? Blob::kData : Blob::kDiff, in.Singles());
  }
  if (command == "write_mean") {
    const mxArray* mean = in.Singles();
    return WriteMean(mean, in.Text());
  }
  throw Error("there is no command " + command);
}

}  // namespace

void mexFunction(int /*results*/, mxArray** result, int count, const mxArray** arguments) {
  static string failure;  // MATLAB's error does not return, and may run no destructors.
  try {
    FLAGS_log_year_in_prefix = false;
    mexAtExit([] { held.clear(); });
    Arguments in(arguments, count);
    const string command = in.Text();
    if (mxArray* answer = Ask(command, in)) {
      *result = answer;
    } else {
      Do(command, in);
    }
    return;
  } catch (const std::exception& error) {
    failure = error.what();
  }
  mexErrMsgIdAndTxt("caffe:error", "%s", failure.c_str());
}
