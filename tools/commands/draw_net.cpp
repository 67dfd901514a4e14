// A net as SVG. Each box lies in the row under its lowest input, as near to under them as it can.
#include <algorithm>
#include <map>
#include <sstream>

#include "../text.h"
#include "caffe/layer_role.hpp"
#include "commands.h"

namespace doppio {
namespace {

using std::string;
using std::vector;

constexpr double kLetter = 7, kLine = 15, kGap = 22;  // For a monospaced font of 11.5 pixels.

// A layer with those that work in place on its top; or, without text, a point on a long edge.
struct Box {
  vector<string> lines;
  vector<int> inputs;
  const char* colour = "";
  int row = 0;
  int onward = 0;       // The point under it, which all its long edges share.
  double x = 0, y = 0;  // Of the middle of its top.

  double width() const {
    size_t letters = 0;
    for (const string& line : lines) letters = std::max(letters, line.size());
    return lines.empty() ? 0 : kLetter * static_cast<double>(letters + 2);
  }
  double height() const { return kLine * static_cast<double>(lines.size()) + 8; }
};

string Escaped(const string& text) {
  const std::map<char, string> entities{{'<', "&lt;"}, {'>', "&gt;"}, {'&', "&amp;"}};
  string result;
  for (const char c : Printable(AsUtf8(text)))
    result += entities.contains(c) ? entities.at(c) : string(1, c);
  return result;
}

vector<Box> BoxesOf(const caffe::Net<float>& net) {
  vector<Box> boxes;
  std::map<int, int> box_of_blob;
  for (int i = 0; i < std::ssize(net.layers()); ++i) {
    caffe::Layer<float>& layer = *net.layers()[i];
    const string type = layer.type();
    const vector<int>&bottoms = net.bottom_ids(i), &tops = net.top_ids(i);
    const bool is_split = caffe::RoleOf(type) == caffe::LayerRole::kSplit;
    if (is_split || (bottoms.size() == 1 && bottoms == tops)) {
      const int source = box_of_blob.at(bottoms[0]);
      if (!is_split) boxes[source].lines[1] += " + " + type;
      for (const int top : tops) box_of_blob[top] = source;
      continue;
    }
    Box box{{net.layer_names()[i], type}};
    for (const int top : tops) box.lines.push_back(ShapeText(*net.blobs()[top]));
    box.colour = bottoms.empty() ? "#d9ead3" : layer.blobs().empty() ? "#f3f3f3" : "#cfe2f3";
    for (const int bottom : bottoms)
      box.row = std::max(box.row, boxes[box_of_blob.at(bottom)].row + 1);
    for (const int bottom : bottoms) {
      int input = box_of_blob.at(bottom);
      for (; boxes[input].row + 1 < box.row; input = boxes[input].onward) {
        if (boxes[input].onward > 0) continue;
        boxes[input].onward = static_cast<int>(boxes.size());
        boxes.push_back({.lines = {}, .inputs = {input}, .row = boxes[input].row + 1});
      }
      box.inputs.push_back(input);
    }
    for (const int top : tops) box_of_blob[top] = static_cast<int>(boxes.size());
    boxes.push_back(box);
  }
  return boxes;
}

// Returns the height of the whole.
double Arrange(vector<Box>& boxes) {
  std::map<int, vector<Box*>> rows;
  for (Box& box : boxes) rows[box.row].push_back(&box);
  double y = kGap;
  for (auto& [number, row] : rows) {
    for (Box* box : row) {
      for (const int input : box->inputs)
        box->x += boxes[input].x / static_cast<double>(box->inputs.size());
    }
    std::ranges::stable_sort(row, {}, &Box::x);
    // Push the boxes apart, and then move the row back by the mean of those pushes.
    double edge = -1e9, pushed = 0, height = 0;
    for (Box* box : row) {
      const double x = std::max(box->x, edge + box->width() / 2);
      pushed += x - std::exchange(box->x, x);
      edge = x + box->width() / 2 + kGap / 2;
      height = std::max(height, box->height());
    }
    for (Box* box : row) {
      box->x -= pushed / static_cast<double>(row.size());
      box->y = y;
    }
    y += height + kGap * (row.size() > 2 ? 2 : 1);
  }
  return y;
}

}  // namespace

string DrawNet(const caffe::Net<float>& net) {
  vector<Box> boxes = BoxesOf(net);
  const double height = Arrange(boxes);
  std::map<int, double> row_ends;
  double left = 0, right = 0;
  for (const Box& box : boxes) {
    row_ends[box.row] = std::max(row_ends[box.row], box.y + box.height());
    left = std::min(left, box.x - box.width() / 2 - kGap);
    right = std::max(right, box.x + box.width() / 2 + kGap);
  }
  std::ostringstream svg;
  svg << "<svg xmlns='http://www.w3.org/2000/svg' viewBox='" << left << " 0 " << right - left << " "
      << height << "' width='" << right - left << "' height='" << height
      << "' font-family='monospace' font-size='11.5' text-anchor='middle'>\n<title>"
      << Escaped(net.name()) << "</title>\n<rect x='" << left
      << "' width='100%' height='100%' fill='white'/>\n";
  for (const Box& box : boxes) {
    for (const int input : box.inputs) {
      const Box& from = boxes[input];
      const double start = row_ends[from.row], middle = (start + box.y) / 2;
      svg << "<path fill='none' stroke='#666' d='M" << from.x << " "
          << from.y + (from.lines.empty() ? 0 : from.height()) << " V" << start << " C" << from.x
          << " " << middle << " " << box.x << " " << middle << " " << box.x << " " << box.y
          << "'/>\n";
    }
    if (box.lines.empty()) continue;
    svg << "<rect x='" << box.x - box.width() / 2 << "' y='" << box.y << "' width='" << box.width()
        << "' height='" << box.height() << "' rx='5' stroke='#666' fill='" << box.colour << "'/>\n";
    for (size_t i = 0; i < box.lines.size(); ++i) {
      svg << "<text x='" << box.x << "' y='" << box.y + kLine * static_cast<double>(i + 1) << "'"
          << (i == 0 ? " font-weight='bold'>" : ">") << Escaped(box.lines[i]) << "</text>\n";
    }
  }
  svg << "</svg>\n";
  return svg.str();
}

}  // namespace doppio
