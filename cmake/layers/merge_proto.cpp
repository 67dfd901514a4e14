// merge_proto OUT OURS FORK...: writes our caffe.proto with what only the forks' have. The inputs
// are the descriptor sets that protoc makes. Everything is matched by name, and ours wins.
#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <stdexcept>

namespace {

namespace pb = google::protobuf;

// RefuseForkFields knows a fork's setting by a number from this one on.
constexpr int kFirstForkNumber = 100000000;

pb::FileDescriptorProto Read(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  pb::FileDescriptorSet set;
  if (!set.ParseFromIstream(&file) || set.file_size() != 1 || set.file(0).package() != "caffe")
    throw std::runtime_error(path + " is not of the package caffe");
  return set.file(0);
}

// Calls `merge` for each of theirs that we have too, and else `adopt` with a copy among ours.
template <class List, class Merge, class Adopt>
void Unite(List& ours, const List& theirs, Merge merge, Adopt adopt) {
  for (const auto& item : theirs) {
    const auto own = std::find_if(ours.begin(), ours.end(),
                                  [&](const auto& other) { return other.name() == item.name(); });
    own != ours.end() ? merge(*own, item) : adopt(*ours.Add() = item);
  }
}

// Settings are written by name. Stored data keeps the fork's number where that is free.
template <class List, class Item>
void Renumber(const List& all, Item& added, bool is_setting) {
  const auto is_taken = [&](const Item& item) {
    return &item != &added && item.number() == added.number();
  };
  if (is_setting || std::any_of(all.begin(), all.end(), is_taken))
    added.set_number(kFirstForkNumber + all.size());
}

constexpr auto kNothing = [](const auto&...) {};

void MergeEnum(pb::EnumDescriptorProto& ours, const pb::EnumDescriptorProto& theirs) {
  Unite(*ours.mutable_value(), theirs.value(), kNothing,
        [&](auto& value) { Renumber(ours.value(), value, /*is_setting=*/true); });
}

void MergeMessage(pb::DescriptorProto& ours, const pb::DescriptorProto& theirs) {
  const auto compare = [&](const pb::FieldDescriptorProto& own, const auto& other) {
    const auto fallback = [](const auto& field) {
      const std::string value(field.default_value());
      return value == "0" || value == "false" ? "" : value;
    };
    if (own.type() == other.type() && own.label() == other.label() &&
        (fallback(own) == fallback(other) || own.type() == pb::FieldDescriptorProto::TYPE_ENUM))
      return;
    std::cout << "LAYERS: " << ours.name() << "." << own.name()
              << " keeps Doppio's type and default, which differ from the fork's\n";
  };
  Unite(*ours.mutable_field(), theirs.field(), compare, [&](pb::FieldDescriptorProto& field) {
    field.clear_oneof_index();
    Renumber(ours.field(), field, std::string_view(ours.name()).ends_with("Parameter"));
  });
  Unite(*ours.mutable_enum_type(), theirs.enum_type(), MergeEnum, kNothing);
  Unite(*ours.mutable_nested_type(), theirs.nested_type(), MergeMessage, kNothing);
}

}  // namespace

int main(int argc, char** argv) try {
  pb::FileDescriptorProto ours = Read(argv[2]);
  for (int i = 3; i < argc; ++i) {
    const pb::FileDescriptorProto theirs = Read(argv[i]);
    Unite(*ours.mutable_message_type(), theirs.message_type(), MergeMessage, kNothing);
    Unite(*ours.mutable_enum_type(), theirs.enum_type(), MergeEnum, kNothing);
  }
  pb::DescriptorPool pool;
  const pb::FileDescriptor* merged = pool.BuildFile(ours);  // It logs any conflict.
  if (merged == nullptr) throw std::runtime_error("a caffe.proto conflicts with Doppio's");
  if (!(std::ofstream(argv[1]) << merged->DebugString() << std::flush))
    throw std::runtime_error(std::string("cannot write ") + argv[1]);
} catch (const std::exception& error) {
  std::cerr << "LAYERS: " << error.what() << "\n";
  return 1;
}
