// It is python/caffe/commands/convert_annoset.py.
#include "python_command.h"

int main(int argc, char** argv) {
  return doppio::RunInPython("convert_annoset", {argv + 1, argv + argc});
}
