// It is python/caffe/commands/get_image_size.py.
#include "python_command.h"

int main(int argc, char** argv) {
  return doppio::RunInPython("get_image_size", {argv + 1, argv + argc});
}
