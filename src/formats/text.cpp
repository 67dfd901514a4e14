#include "formats/text.h"

#include <google/protobuf/io/tokenizer.h>

#include <algorithm>
#include <string_view>
#include <vector>

#include "caffe/layer_factory.hpp"
#include "caffe/layer_role.hpp"
#include "core/error.h"
#include "formats/disk.h"

namespace doppio {
namespace {

namespace pb = google::protobuf;

// Later errors only follow from the first.
struct FirstError : pb::io::ErrorCollector {
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int at_line, int /*column*/, absl::string_view message) override {
#else
  void AddError(int at_line, int /*column*/, const std::string& message) override {
#endif
    if (!what.empty()) return;
    line = at_line;
    what = message;
  }
  int line = -1;  // From 0.
  std::string what;
};

// What stands between the index-th pair of double quotes.
std::string QuotedPart(const std::string& message, int index) {
  std::istringstream parts(message);
  std::string part;
  for (int i = 0; i < 2 * index + 2; ++i) std::getline(parts, part, '"');
  return part;
}

// The fields of forks that change results in ways that Doppio does not follow.
std::string ForkAdvice(const std::string& name) {
  const auto is_among = [&](std::string_view names) {
    return names.find(" " + name + " ") != std::string_view::npos;
  };
  if (is_among(" torch_pooling lambda bn_stats_batch_size random_resize_param"
               " random_aspect_ratio_param bgr2rgb img_rand_resize_lower img_rand_resize_upper"
               " rand_resize_ratio_lower rand_resize_ratio_upper "))
    return "; it is a field of NVCaffe or Intel Caffe that changes results and is not supported";
  return "";
}

// Names the nearest field of the message type, or else the blocks that have this field.
std::string FieldAdvice(const std::string& type_name, const std::string& name) {
  const pb::Descriptor* type =
      pb::DescriptorPool::generated_pool()->FindMessageTypeByName(type_name);
  if (type == nullptr) return "";
  if (type == caffe::NetParameter::descriptor() &&
      caffe::SolverParameter::descriptor()->FindFieldByName(name) != nullptr) {
    return "; that is a solver's field, and a net was expected here";
  }
  if (type == caffe::SolverParameter::descriptor() &&
      caffe::NetParameter::descriptor()->FindFieldByName(name) != nullptr) {
    return "; that is a net's field, and a solver was expected here";
  }
  if (!ForkAdvice(name).empty()) return ForkAdvice(name);
  if (name == "layer" || name == "layers") return "; is a \"}\" missing above?";
  std::vector<std::string> fields;
  std::vector<std::string> owners;
  for (int i = 0; i < type->field_count(); ++i) {
    const pb::Descriptor* block = type->field(i)->message_type();
    fields.emplace_back(type->field(i)->name());
    if (block != nullptr && block->FindFieldByName(name) != nullptr)
      owners.push_back(fields.back());
  }
  return owners.empty() ? DidYouMean(name, fields)
                        : "; it belongs inside " + Joined(owners, " or ");
}

// The values that fields of this name can take, in the innermost block that the parser reached.
std::vector<std::string> EnumValues(const pb::Message& message, const std::string& name) {
  const pb::Reflection& reflection = *message.GetReflection();
  std::vector<const pb::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr) continue;
    const int last = field->is_repeated() ? reflection.FieldSize(message, field) - 1 : -1;
    auto values = EnumValues(last < 0 ? reflection.GetMessage(message, field)
                                      : reflection.GetRepeatedMessage(message, field, last),
                             name);
    if (!values.empty()) return values;
  }
  std::vector<std::string> values;
  const pb::FieldDescriptor* field = message.GetDescriptor()->FindFieldByName(name);
  const pb::EnumDescriptor* type = field != nullptr ? field->enum_type() : nullptr;
  for (int i = 0; type != nullptr && i < type->value_count(); ++i) {
    values.emplace_back(type->value(i)->name());
  }
  return values;
}

// A fork's layer fails at its own block, but the cause is that its type is unknown.
std::string UnknownTypeOr(const caffe::LayerParameter& layer, const std::string& otherwise) {
  try {
    if (layer.has_type() && caffe::RoleOf(layer.type()) != caffe::LayerRole::kPython)
      caffe::LayerRegistry<float>::CreateLayer(layer);
    return otherwise;
  } catch (const caffe::Error& error) {
    return error.what();
  }
}

// `parsed` is as much as was read before the error.
[[noreturn]] void Explain(const std::string& path, std::string_view text, const FirstError& error,
                          const pb::Message& parsed) {
  constexpr size_t kLongestQuote = 160;
  std::string what = error.what.substr(0, 2 * kLongestQuote);
  if (what.ends_with('.')) what.pop_back();
  if (error.line < 0) Fail(path, ": ", what);

  size_t at = 0;  // Ends up within the line to blame.
  for (int line = 0; line <= error.line; ++line) {
    at = std::min(text.find('\n', line == 0 ? 0 : at + 1), text.size());
  }
  const auto* net = dynamic_cast<const caffe::NetParameter*>(&parsed);
  const bool at_end = what.ends_with("got: ");
  std::string culprit;  // The parser reports these when it is past them, maybe by lines.
  if (what.starts_with("Message type") && what.find("has no field") != std::string::npos) {
    const std::string type = QuotedPart(what, 0);
    culprit = QuotedPart(what, 1);
    what = Str(type.substr(type.find('.') + 1), " has no field ", Quoted(culprit),
               FieldAdvice(type, culprit));
    if (type == "caffe.LayerParameter" && net != nullptr && !net->layer().empty())
      what = UnknownTypeOr(*net->layer().rbegin(), what);
  } else if (what.starts_with("Unknown enumeration value")) {
    const std::string field = QuotedPart(what, 1);
    culprit = QuotedPart(what, 0);
    what = Str(field, " cannot be ", culprit, "; write one of ", Joined(EnumValues(parsed, field)));
  } else if (at_end) {
    what = "the file ends too early; is a \"}\" or a value missing?";
    at = text.find_last_not_of(" \t\n");
  } else if (what.starts_with("Interpreting non ascii")) {
    what = "a curly quote, no-break space or the like stands outside a string; retype it plainly";
  } else if (what.starts_with("Invalid escape")) {
    what += "; write paths with forward slashes";
  } else if (what.starts_with("Expected string")) {
    what += "; put the value in double quotes";
  } else if (what.starts_with("Expected identifier, got: ") && std::isdigit(what.back()) != 0) {
    what += "; write decimals with a point, and several values as [1, 2]";
  }
  if (!culprit.empty()) at = std::min(at, text.rfind(culprit, at));

  const std::string_view before = text.substr(0, at);
  std::string line(text.substr(before.rfind('\n') + 1, kLongestQuote));
  line = line.substr(0, line.find('\n'));
  std::ranges::replace_if(
      line, [](unsigned char c) { return c < ' '; }, ' ');
  line.erase(0, line.find_first_not_of(' '));
  const bool named = net != nullptr && !net->layer().empty() && net->layer().rbegin()->has_name();
  Fail(path, ":", std::ranges::count(before, '\n') + 1, ": ",
       named ? Str("in or after layer ", Quoted(net->layer().rbegin()->name()), ": ") : "", what,
       "\n    ", line);
}

}  // namespace

void ReadText(const std::string& path, pb::Message& message, TextPlaces* places) {
  ParseText(path, ReadTextFile(path, kMaxPrototxtBytes), message, places);
}

void ParseText(const std::string& path, const std::string& text, pb::Message& message,
               TextPlaces* places) {
  FirstError error;
  pb::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.WriteLocationsTo(places);
  parser.SetRecursionLimit(100);  // As for binary files. Caffe's own messages nest five deep.
  if (!parser.ParseFromString(text, &message)) Explain(path, text, error, message);
}

std::vector<std::string> ReadLabelMap(const std::string& path, bool display_names) {
  caffe::LabelMap map;
  ReadText(path, map);
  std::vector<std::string> names;
  for (const caffe::LabelMapItem& item : map.item()) {
    Require(item.label() >= 0 && item.label() < map.item_size(), path, ": label: ", item.label(),
            " is out of range; number the items from 0, without gaps");
    names.resize(std::max<size_t>(names.size(), item.label() + 1));
    names[item.label()] =
        display_names && item.has_display_name() ? item.display_name() : item.name();
  }
  return names;
}

}  // namespace doppio
