#include "caffe/util/io.hpp"
#include "caffe/util/upgrade_proto.hpp"
#include "main.h"

int main(int argc, char** argv) {
  const char* usage = "Usage: upgrade_net_proto_text IN OUT\nRewrites a net in today's format.";
  return doppio::Main(argc, argv, usage, [](const doppio::Arguments& arguments) {
    doppio::RequireArguments(arguments, 2, 2);
    caffe::NetParameter param;
    caffe::ReadNetParamsFromTextFileOrDie(arguments[0], &param);
    caffe::WriteProtoToTextFile(param, arguments[1]);
    return 0;
  });
}
