// The public functions over messages.
#include "caffe/util/io.hpp"

#include <random>

#include "caffe/util/upgrade_proto.hpp"
#include "formats/disk.h"
#include "formats/files.h"
#include "formats/text.h"

namespace caffe {
namespace {

bool TryToRead(void (*read)(const std::string&, Message*), const std::string& path,
               Message* proto) {
  try {
    read(path, proto);
    return true;
  } catch (const Error& error) {
    if (!doppio::Exists(path)) throw;  // Caffe stops here, so programs do not check.
    LOG(ERROR) << error.what();
    return false;
  }
}

}  // namespace

void ReadProtoFromTextFileOrDie(const std::string& path, Message* proto) {
  doppio::ReadText(path, *proto);
}

bool ReadProtoFromTextFile(const std::string& path, Message* proto) {
  return TryToRead(ReadProtoFromTextFileOrDie, path, proto);
}

void WriteProtoToTextFile(const Message& proto, const std::string& path) {
  google::protobuf::TextFormat::Printer printer;
  printer.SetUseUtf8StringEscaping(true);
  printer.SetHideUnknownFields(true);  // The parser would refuse them.
  std::string text;
  if (!printer.PrintToString(proto, &text)) doppio::FailToWrite(path);
  doppio::WriteFile(path, [&](std::ostream& file) { file << text; });
}

void ReadProtoFromBinaryFileOrDie(const std::string& path, Message* proto) {
  doppio::ReadBinary(path, *proto);
}

bool ReadProtoFromBinaryFile(const std::string& path, Message* proto) {
  return TryToRead(ReadProtoFromBinaryFileOrDie, path, proto);
}

void WriteProtoToBinaryFile(const Message& proto, const std::string& path) {
  doppio::WriteBinary(proto, path);
}

void MakeTempDir(string* path) {
  namespace fs = std::filesystem;
  do {
    *path =
        (fs::temp_directory_path() / ("caffe." + std::to_string(std::random_device()()))).string();
  } while (!fs::create_directory(*path));
  fs::permissions(*path, fs::perms::owner_all);
}

void ReadNetParamsFromTextFileOrDie(const std::string& path, NetParameter* param) {
  *param = doppio::ReadNet(path).param;
}

void ReadNetParamsFromBinaryFileOrDie(const std::string& path, NetParameter* param) {
  *param = doppio::ReadBinaryNet(path);
}

void ReadSolverParamsFromTextFileOrDie(const std::string& path, SolverParameter* param) {
  *param = doppio::ReadSolver(path).param;
}

}  // namespace caffe
