// Trains in a loop of its own: prints the outputs of a test batch as it goes, and saves the
// weights.
#include <caffe/caffe.hpp>
#include <iostream>

using namespace caffe;

int main(int argc, char** argv) try {
  GlobalInit(&argc, &argv);
  if (argc != 3) throw Error("usage: train solver.prototxt out.caffemodel");
  if (Caffe::FindDevice() >= 0) Caffe::set_mode(Caffe::GPU);
  SolverParameter param;
  ReadSolverParamsFromTextFileOrDie(argv[1], &param);
  const shared_ptr<Solver<float>> solver(SolverRegistry<float>::CreateSolver(param));

  while (solver->iter() < param.max_iter()) {
    solver->Step(std::min(100, param.max_iter() - solver->iter()));
    for (const shared_ptr<Net<float>>& test : solver->test_nets()) {
      test->Forward();
      for (const int output : test->output_blob_indices()) {
        std::cout << "iteration " << solver->iter() << ": " << test->blob_names()[output] << " "
                  << test->blobs()[output]->cpu_data()[0] << "\n";
      }
    }
  }

  NetParameter weights;
  solver->net()->ToProto(&weights);
  WriteProtoToBinaryFile(weights, argv[2]);
} catch (const Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
