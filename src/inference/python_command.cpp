// The way from the `caffe` program to the commands that are written in Python.
#include "caffe/util/deploy.hpp"
#include "core/os.h"

namespace caffe {

int RunPythonCommand(const vector<string>& words) {
  return doppio::LoadOptional<int(const vector<string>&)>("doppio_python", "RunCommand",
                                                          "this command", "USE_PYTHON")(words);
}

}  // namespace caffe
