// For interfaces.py: prints the milliseconds for each Net::Forward(), in each of some rounds.
#include <caffe/caffe.hpp>
#include <iostream>

int main(int argc, char** argv) {
  CHECK_EQ(argc, 5) << "usage: bench_forward NET cpu|gpu ROUNDS CALLS";
  if (std::string(argv[2]) == "gpu") caffe::Caffe::set_mode(caffe::Caffe::GPU);
  caffe::Net<float> net(argv[1], caffe::TEST);
  caffe::Blob<float>& input = *net.input_blobs()[0];
  caffe::caffe_rng_uniform<float>(input.count(), -1, 1,
                                  input.lease(caffe::Blob<float>::kData).get());
  const int calls = std::stoi(argv[4]);
  for (int round = std::stoi(argv[3]); round > 0; --round) {
    caffe::Timer timer;
    timer.Start();
    for (int call = 0; call < calls; ++call) net.Forward();
    std::cout << timer.MilliSeconds() / static_cast<float>(calls) << "\n";
  }
}
