#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "model/module.h"

namespace sim {
namespace {

// Words and single punctuation marks, without comments.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) {}

  // Empty at the end.
  std::string_view next() {
    skip_blanks();
    size_t length = std::min<size_t>(1, rest_.size());
    if (length && (in_word(rest_[0]) || rest_[0] == '.')) {
      while (length < rest_.size() && in_word(rest_[length])) ++length;
    }
    std::string_view token = rest_.substr(0, length);
    rest_.remove_prefix(length);
    return token;
  }

  std::string_view peek() const { return Tokens(*this).next(); }

  std::string_view expect() {
    std::string_view token = next();
    require(!token.empty(), CUDA_ERROR_INVALID_PTX);
    return token;
  }

 private:
  static bool in_word(unsigned char c) { return std::isalnum(c) || c == '_' || c == '$'; }

  void skip_past(std::string_view end) {
    size_t found = rest_.find(end);
    rest_.remove_prefix(found == rest_.npos ? rest_.size() : found + end.size());
  }

  void skip_blanks() {
    while (!rest_.empty()) {
      if (rest_.starts_with("//")) {
        skip_past("\n");
      } else if (rest_.starts_with("/*")) {
        skip_past("*/");
      } else if (std::isspace(static_cast<unsigned char>(rest_[0]))) {
        rest_.remove_prefix(1);
      } else {
        return;
      }
    }
  }

  std::string_view rest_;
};

size_t ptx_number(std::string_view token) {
  return std::strtoull(std::string(token).c_str(), nullptr, 0);
}

struct Variable {
  size_t size = 0, alignment = 0;
};

// What follows .param or .shared, such as `.align 8 .b8 name[32]`.
Variable parse_variable(Tokens& tokens) {
  Variable variable;
  bool describes_pointee = false;
  for (auto token = tokens.expect(); token[0] == '.'; token = tokens.expect()) {
    if (token == ".ptr") {
      describes_pointee = true;
    } else if (token == ".align") {
      size_t alignment = ptx_number(tokens.expect());
      if (!describes_pointee) variable.alignment = alignment;
    } else if (token.size() > 2 && std::isdigit(token[2])) {
      variable.size = ptx_number(token.substr(2)) / 8;
    }
  }
  require(variable.size, CUDA_ERROR_INVALID_PTX);
  variable.alignment = std::max(variable.alignment, variable.size);
  if (tokens.peek() == "[") {
    tokens.next();
    variable.size *= ptx_number(tokens.expect());
  }
  return variable;
}

Function parse_entry(Tokens& tokens) {
  Function function;
  function.name = tokens.expect();
  for (auto token = tokens.expect(); token != "{"; token = tokens.expect()) {
    if (token != ".param") continue;
    auto [size, alignment] = parse_variable(tokens);
    function.parameters.push_back({round_up(function.argument_size(), alignment), size});
  }
  std::string_view previous = "{";
  for (int depth = 1; depth > 0;) {
    std::string_view token = tokens.expect();
    depth += (token == "{") - (token == "}");
    bool starts_statement = previous == "{" || previous == ";";
    if (token == ".shared" && starts_statement)
      function.shared_bytes += parse_variable(tokens).size;
    if (token == ".local" && starts_statement) function.local_bytes += parse_variable(tokens).size;
    previous = token;
  }
  return function;
}

}  // namespace

std::vector<Function> parse_ptx(std::string_view text) {
  Tokens tokens(text);
  require(tokens.next() == ".version", CUDA_ERROR_INVALID_IMAGE);
  std::vector<Function> functions;
  for (auto token = tokens.next(); !token.empty(); token = tokens.next()) {
    if (token == ".entry") functions.push_back(parse_entry(tokens));
  }
  return functions;
}

}  // namespace sim
