// Users' names as text that a terminal or a shell will not act on.
#pragma once

#include <string>
#include <string_view>

namespace doppio {

// A byte as text, such as \x1B.
inline std::string EscapedByte(unsigned char byte) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  return {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
}

// Escapes the control characters that are not in `kept`, including UTF-8's U+0080 to U+009F.
inline std::string Printable(std::string_view text, std::string_view kept = "") {
  std::string printable;
  for (size_t i = 0; i < text.size(); ++i) {
    const unsigned char byte = text[i], next = i + 1 < text.size() ? text[i + 1] : 0;
    if (byte == 0xC2 && next >= 0x80 && next < 0xA0) {
      printable += EscapedByte(text[++i]);
    } else if ((byte < ' ' || byte == 0x7F) && kept.find(text[i]) == std::string_view::npos) {
      printable += EscapedByte(byte);
    } else {
      printable += text[i];
    }
  }
  return printable;
}

// As one word of a POSIX shell's command.
inline std::string ShellWord(const std::string& text) {
  constexpr const char* kSafe =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_@%+=:,./-";
  if (!text.empty() && text.find_first_not_of(kSafe) == std::string::npos) return text;
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return word + "'";
}

}  // namespace doppio
