#include "caffe/util/io.hpp"
#include "caffe/util/upgrade_proto.hpp"
#include "main.h"

int main(int argc, char** argv) {
  const char* usage =
      "Usage: upgrade_solver_proto_text IN OUT\nRewrites a solver in today's format.";
  return doppio::Main(argc, argv, usage, [](const doppio::Arguments& arguments) {
    doppio::RequireArguments(arguments, 2, 2);
    caffe::SolverParameter param;
    caffe::ReadSolverParamsFromTextFileOrDie(arguments[0], &param);
    caffe::WriteProtoToTextFile(param, arguments[1]);
    return 0;
  });
}
