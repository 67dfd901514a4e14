// Checks the Softplus layer, which is linked in, against the built-in BNLL: forward and backward.
#include <caffe/caffe.hpp>
#include <iostream>

using namespace caffe;

namespace {

bool AreClose(int count, const float* a, const float* b) {
  const auto close = [](float x, float y) { return std::abs(x - y) <= 1e-4 * (1 + std::abs(y)); };
  return caffe_cpu_asum(count, b) > 0 && std::equal(a, a + count, b, close);
}

}  // namespace

int main(int argc, char** argv) try {
  GlobalInit(&argc, &argv);
  if (argc != 2) throw Error("usage: own_layer net.prototxt");
  if (Caffe::FindDevice() >= 0) Caffe::set_mode(Caffe::GPU);
  Net<float> net(argv[1], TRAIN);
  const vector<string>& names = net.layer_names();
  const auto own = std::find(names.begin(), names.end(), "own") - names.begin();
  const auto& tops = net.top_vecs();
  const auto& bottoms = net.bottom_vecs();
  const int count = tops.at(own)[0]->count();
  for (int pass = 0; pass < 10; ++pass) {
    net.ForwardBackward();
    if (!AreClose(count, tops[own][0]->cpu_data(), tops.at(own + 1)[0]->cpu_data()))
      throw Error("the values differ");
    if (!AreClose(count, bottoms[own][0]->cpu_diff(), bottoms[own + 1][0]->cpu_diff()))
      throw Error("the gradients differ");
  }
  std::cout << "Softplus agrees with BNLL on " << Caffe::Describe() << "\n";
} catch (const Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
