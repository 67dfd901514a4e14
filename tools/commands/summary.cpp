// caffe summary: a net's layers as a table, its plan, and its picture.
#include <iomanip>
#include <iostream>
#include <set>

#include "../text.h"
#include "caffe/caffe.hpp"
#include "caffe/layer_role.hpp"
#include "caffe/util/files.hpp"
#include "caffe/util/outputs.hpp"
#include "commands.h"

DEFINE_bool(plan, false, "also run the net, and list its fused ops and kernels");

namespace doppio {
namespace {

using std::string;
using std::vector;
using Net = caffe::Net<float>;
using Row = vector<string>;

string Fixed(double value, int decimals) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(decimals) << value;
  return text.str();
}

// "1,234,567"
string Counted(int64_t count) {
  string digits = std::to_string(count);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  return digits;
}

string Memory(int64_t floats) {
  const double kibibytes = static_cast<double>(floats) * sizeof(float) / 1024;
  if (kibibytes < 1) return std::to_string(floats * sizeof(float)) + " B";
  return kibibytes < 1024 ? Fixed(kibibytes, 1) + " KiB" : Fixed(kibibytes / 1024, 1) + " MiB";
}

// In characters of UTF-8.
size_t Width(const string& text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xC0) != 0x80; });
}

// `sides` has an l or an r for each column.
void PrintTable(vector<Row> rows, const string& sides) {
  vector<size_t> widths(sides.size());
  for (Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = Printable(AsUtf8(row[i]));
      widths[i] = std::max(widths[i], Width(row[i]));
    }
  }
  for (const Row& row : rows) {
    string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const string gap(widths[i] - Width(row[i]), ' ');
      line += (sides[i] == 'l' ? row[i] + gap : gap + row[i]) + "  ";
    }
    std::cout << line.substr(0, line.find_last_not_of(' ') + 1) << "\n";
  }
}

void PrintLayers(const Net& net) {
  const vector<caffe::LayerWork> work = caffe::CountWork(net);
  const std::set<const void*> owned(net.learnable_params().begin(), net.learnable_params().end());
  vector<Row> rows{{"Layer", "Type", "Shape", "Parameters", "Operations", "Memory"}};
  int64_t all_params = 0, all_values = 0;
  caffe::LayerWork all_work;
  for (size_t i = 0; i < net.layers().size(); ++i) {
    const string type = net.layers()[i]->type();
    if (caffe::RoleOf(type) == caffe::LayerRole::kSplit) continue;
    int64_t params = 0, values = 0;
    string shapes;
    for (const auto& blob : net.layers()[i]->blobs())
      params += owned.contains(blob.get()) ? blob->count() : 0;
    for (const caffe::Blob<float>* top : net.top_vecs()[i]) {
      shapes += (shapes.empty() ? "" : ", ") + ShapeText(*top);
      if (std::ranges::count(net.bottom_vecs()[i], top) == 0) values += top->count();
    }
    const int64_t operations = work[i].multiply_adds + work[i].others;
    rows.push_back({net.layer_names()[i], type, shapes, params > 0 ? Counted(params) : "-",
                    operations > 0 ? Counted(operations) : "-", values > 0 ? Memory(values) : "-"});
    all_params += params;
    all_values += values;
    all_work.multiply_adds += work[i].multiply_adds;
    all_work.others += work[i].others;
  }
  rows.push_back({"Total", "", "", Counted(all_params),
                  Counted(all_work.multiply_adds + all_work.others), Memory(all_values)});
  PrintTable(rows, "lllrrr");
  std::cout << "\nThe parameters take " << Memory(all_params) << ". Of the operations, "
            << Counted(all_work.multiply_adds)
            << " are the multiply-adds of convolutions and products.\n";
}

// The engine whose kernel it is. Each engine falls back on those under it.
string EngineOf(const string& kernel) {
  if (caffe::Caffe::mode() == caffe::Caffe::GPU)
    return kernel.starts_with("cudnn") ? "cudnn" : "cuda";
  return kernel.starts_with("plain") ? "blas" : "cpu";
}

void PrintPlan(Net& net) {
  vector<Row> rows{{"Pass", "Engine", "Kernel", "ms", "Layers"}};
  for (const caffe::NetTiming::Op& op : caffe::TimeNet(net, 3).ops) {
    if (op.layers.empty()) continue;
    string layers;
    for (const int layer : op.layers)
      layers += (layers.empty() ? "" : " + ") + net.layer_names()[layer];
    rows.push_back({op.backward ? "backward" : "forward", EngineOf(op.kernel), op.kernel,
                    Fixed(op.time, 3), layers});
  }
  std::cout << "\nThe plan on " << caffe::Caffe::Describe() << ":\n";
  PrintTable(rows, "lllrl");
}

// The data is not needed just to see the net.
std::shared_ptr<Net> Open(caffe::Phase phase) {
  caffe::DeployOptions options = DeployOptionsOfFlags();
  options.state.set_phase(phase);
  options.losses = caffe::DeployOptions::kKeep;
  if (!options.shape.empty()) return caffe::Deploy(FLAGS_model, options);
  try {
    const vector<string> stages(options.state.stage().begin(), options.state.stage().end());
    return std::make_shared<Net>(FLAGS_model, phase, options.state.level(), &stages);
  } catch (const caffe::Error& error) {
    auto net = caffe::Deploy(FLAGS_model, options);
    LOG(WARNING) << error.what() << ". An Input layer stands in for it";
    return net;
  }
}

}  // namespace

string ShapeText(const caffe::Blob<float>& blob) {
  string text;
  for (const int size : blob.shape()) text += (text.empty() ? "" : " x ") + std::to_string(size);
  return text.empty() ? "scalar" : text;
}

void Summarize(caffe::Phase phase) {
  if (!FLAGS_draw.empty() && !FLAGS_draw.ends_with(".svg") && !FLAGS_draw.ends_with(".SVG"))
    throw caffe::Error("--draw=" + FLAGS_draw + " must name an .svg file");
  const std::shared_ptr<Net> net = Open(phase);
  for (const string& file : caffe::SplitList(FLAGS_weights)) net->CopyTrainedLayersFrom(file);
  PrintLayers(*net);
  if (!FLAGS_draw.empty()) caffe::WriteWholeFile(FLAGS_draw, DrawNet(*net));
  if (FLAGS_plan) PrintPlan(*net);
}

}  // namespace doppio
