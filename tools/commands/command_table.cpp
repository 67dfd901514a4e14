#include "command_table.h"

#include <iomanip>

#include "../terminal.h"

namespace doppio {
namespace {

using caffe::Error;
using std::string;

// tools/caffe.bash reads these pages.
void PrintCommands() {
  std::cout << "Usage: caffe COMMAND [FLAGS]\n\n"
               "Doppio trains and runs Caffe's nets. `caffe help COMMAND` describes a command.\n\n"
               "Commands:\n";
  for (const Command& command : Commands())
    std::cout << "  " << std::left << std::setw(14) << command.name << command.summary << "\n";
}

void PrintHelp(const Command& command) {
  std::cout << "Usage: caffe " << command.name << " " << command.usage << "\n\n"
            << command.summary << ".\n\nExample:\n  caffe " << command.name << " "
            << command.example << "\n";
  if (!command.inputs.empty()) std::cout << "\nArguments:\n  INPUT  " << command.inputs << "\n";
  PrintFlags(command.flags);
}

void RefuseOtherFlags(const Command& command) {
  for (const Command& other : Commands()) {
    for (const Flag& flag : other.flags) {
      if (!IsGiven(flag.name()) || std::ranges::count(command.flags, flag.name(), &Flag::name) > 0)
        continue;
      const bool is_count = command.name == "train" && flag.name() == "iterations";
      throw Error("--" + flag.name() + " is a flag of " + other.name + ", and " + command.name +
                  " does not use it; " +
                  (is_count ? "set max_iter in the solver"
                            : "`caffe help " + command.name + "` lists its flags"));
    }
  }
}

}  // namespace

const Command& FindCommand(const string& name) {
  std::vector<string> names;
  for (const Command& command : Commands()) {
    if (command.name == name) return command;
    names.push_back(command.name);
  }
  const string nearest = caffe::Suggestion(name, names);
  throw Error("there is no command \"" + name + "\"" +
              (nearest.empty() ? "; `caffe help` lists them" : nearest));
}

const Command* ChooseCommand(CommandLine& line) {
  Arguments& words = line.arguments;
  for (; !words.empty() && words[0] == "help"; words.erase(words.begin())) line.wants_help = true;
  if (words.empty()) {
    if (!line.wants_help) line.SetFlags({{"help"}, {"version"}}, "caffe help COMMAND");
    PrintCommands();
    return nullptr;
  }
  const Command& command = FindCommand(words[0]);
  words.erase(words.begin());
  Terminal::Get().set_name("caffe " + command.name);
  if (command.run == nullptr) {
    if (line.wants_help) return &command;
    throw Error("write the command before its flags");
  }
  if (line.wants_help) {
    PrintHelp(command);
    return nullptr;
  }
  line.SetFlags(command.flags, "caffe help " + command.name);
  RefuseOtherFlags(command);
  if (!words.empty() && command.inputs.empty())
    throw Error("\"" + words[0] + "\" is not a flag; write flags as --name=value");
  return &command;
}

}  // namespace doppio
