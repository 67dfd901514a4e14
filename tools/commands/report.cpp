#include "report.h"

#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/json_util.h>

#include <cmath>
#include <iomanip>
#include <iostream>
#include <locale>
#include <sstream>
#include <utility>

#include "../text.h"
#include "commands.h"

namespace doppio {
namespace {

using caffe::Error;
using caffe::Finding;
using std::string;
using std::vector;

// A spreadsheet would take a cell that starts like a formula for one.
string CsvText(const string& text) {
  const bool is_formula = text.find_first_of("=+-@\t\r") == 0;
  if (!is_formula && text.find_first_of(",\"\r\n") == string::npos) return text;
  std::ostringstream cell;
  cell << std::quoted((is_formula ? "'" : "") + text, '"', '"');
  return cell.str();
}

string JsonText(const string& text) {
  google::protobuf::Value value;
  value.set_string_value(AsUtf8(text));
  string json;
  if (!google::protobuf::util::MessageToJsonString(value, &json).ok())
    throw Error("cannot write \"" + text + "\" as JSON");
  return json;
}

// To a tenth of a pixel.
string Sides(const std::array<float, 4>& box, const char* separator) {
  std::ostringstream text;
  for (const char* before = ""; const float side : box)
    text << std::exchange(before, separator) << std::round(side * 10) / 10;
  return text.str();
}

}  // namespace

string AsUtf8(const string& bytes) {
  const auto& utf8 =
      std::use_facet<std::codecvt<char16_t, char8_t, std::mbstate_t>>(std::locale::classic());
  const auto* at = reinterpret_cast<const char8_t*>(bytes.data());
  std::ostringstream text;
  for (const char8_t* end = at + bytes.size(); at < end;) {
    std::mbstate_t state{};
    const int valid = utf8.length(state, at, end, bytes.size());
    text.write(reinterpret_cast<const char*>(at), valid);
    at += valid;
    if (at < end) text << EscapedByte(*at++);
  }
  return text.str();
}

Report::Report(string format, bool has_boxes) : format_(std::move(format)), has_boxes_(has_boxes) {
  if (format_ == "json") std::cout << "[";
  if (format_ == "csv")
    std::cout << "image,rank,class,name,score" << (has_boxes ? ",x1,y1,x2,y2\n" : "\n");
}

Report::~Report() { std::cout << (format_ == "json" ? "\n]\n" : "") << std::flush; }

void Report::Add(const string& image, const vector<Finding>& findings) {
  if (format_ == "json") return AddJson(image, findings);
  if (format_ == "text")
    std::cout << Printable(image) << (findings.empty() ? "\n  nothing found\n" : "\n");
  for (int rank = 0; const auto& [label, score, box, name] : findings) {
    if (format_ == "csv") {
      std::cout << CsvText(image) << "," << ++rank << "," << label << "," << CsvText(name) << ","
                << score;
      if (has_boxes_) std::cout << "," << Sides(box, ",");
    } else {
      std::cout << std::fixed << std::setprecision(4) << std::setw(9) << score << "  "
                << Printable(name) << std::setprecision(0);
      if (has_boxes_)
        std::cout << "  from (" << box[0] << ", " << box[1] << ") to (" << box[2] << ", " << box[3]
                  << ")";
    }
    std::cout << "\n";
  }
}

void Report::AddJson(const string& image, const vector<Finding>& findings) {
  std::cout << std::exchange(separator_, ",") << "\n{\"image\": " << JsonText(image)
            << (has_boxes_ ? ", \"boxes\": [" : ", \"classes\": [");
  for (const char* comma = ""; const auto& [label, score, box, name] : findings) {
    std::cout << std::exchange(comma, ", ") << "{\"class\": " << label
              << ", \"name\": " << JsonText(name) << ", \"score\": " << score;
    if (has_boxes_) std::cout << ", \"box\": [" << Sides(box, ", ") << "]";
    std::cout << "}";
  }
  std::cout << "]}";
}

}  // namespace doppio
