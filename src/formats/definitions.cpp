// Nets and solvers, with the lines at which their parts were written.
#include <algorithm>

#include "caffe/util/upgrade_proto.hpp"
#include "core/error.h"
#include "formats/disk.h"
#include "formats/files.h"
#include "formats/text.h"
#include "formats/upgrade.h"

namespace doppio {
namespace {

namespace pb = google::protobuf;

std::string PlaceOf(const std::string& file, int line) {
  if (file.empty()) return "";
  return line > 0 ? Str(file, ":", line, ": ") : file + ": ";
}

// From 1, or 0 if it is not known.
int LineOf(const TextPlaces* places, const pb::FieldDescriptor* field, int index = 0) {
  if (places == nullptr) return 0;
  return places->GetLocation(field, field->is_repeated() ? index : -1).line + 1;
}

NetDefinition Define(caffe::NetParameter param, const std::string& file, const TextPlaces* places) {
  NetDefinition net{std::move(param), file, {}};
  const pb::Descriptor& type = *caffe::NetParameter::descriptor();
  const auto* layers = type.FindFieldByName(net.param.layers().empty() ? "layer" : "layers");
  const int count = caffe::NetParameter::GetReflection()->FieldSize(net.param, layers);
  for (int i = 0; places != nullptr && i < count; ++i)
    net.lines.push_back(LineOf(places, layers, i));
  UpgradeNet(net, LineOf(places, type.FindFieldByName("input")));
  return net;
}

SolverDefinition Define(caffe::SolverParameter written, const std::string& file,
                        const TextPlaces* places) {
  SolverDefinition solver{std::move(written), file};
  caffe::SolverParameter& param = solver.param;
  const pb::Descriptor& type = *caffe::SolverParameter::descriptor();
  for (int i = 0; i < type.field_count(); ++i) {
    if (const int line = LineOf(places, type.field(i)))
      solver.lines.emplace(type.field(i)->name(), line);
  }

  WithPlace(solver.Place("solver_type"), [&] { caffe::UpgradeSolverType(&param); });

  const auto define = [&](const char* field, int index, caffe::NetParameter& net) {
    const TextPlaces* inner =
        places != nullptr ? places->GetTreeForNested(type.FindFieldByName(field), index) : nullptr;
    NetDefinition definition = Define(net, file, inner);
    net = definition.param;
    return definition;
  };
  if (param.has_net_param()) {
    solver.net_param.push_back(define("net_param", -1, *param.mutable_net_param()));
  }
  if (param.has_train_net_param()) {
    solver.train_net_param.push_back(
        define("train_net_param", -1, *param.mutable_train_net_param()));
  }
  for (int i = 0; i < param.test_net_param_size(); ++i) {
    solver.test_net_param.push_back(define("test_net_param", i, *param.mutable_test_net_param(i)));
  }
  return solver;
}

template <class Parameter>
auto Parse(const std::string& path, std::string bytes) {
  Parameter param;
  TextPlaces places;
  ParseText(path, TextOf(path, std::move(bytes)), param, &places);
  Require(param.ByteSizeLong() > 0, path, " is empty, or holds only comments");
  return Define(std::move(param), path, &places);
}

}  // namespace

std::string NetDefinition::Place(int layer) const {
  return PlaceOf(file, layer >= 0 && layer < std::ssize(lines) ? lines[layer] : 0);
}

std::string SolverDefinition::Place(const std::string& field) const {
  return PlaceOf(file, lines.contains(field) ? lines.at(field) : 0);
}

NetDefinition ReadNet(const std::string& path) {
  return ParseNet(path, ReadFile(path, kMaxPrototxtBytes));
}

NetDefinition ParseNet(const std::string& path, std::string bytes) {
  return Parse<caffe::NetParameter>(path, std::move(bytes));
}

NetDefinition DefineNet(const caffe::NetParameter& param) { return Define(param, "", nullptr); }

SolverDefinition ReadSolver(const std::string& path) {
  return Parse<caffe::SolverParameter>(path, ReadFile(path, kMaxPrototxtBytes));
}

SolverDefinition DefineSolver(const caffe::SolverParameter& param) {
  return Define(param, "", nullptr);
}

}  // namespace doppio
