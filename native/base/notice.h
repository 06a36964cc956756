#pragma once

#include <string_view>

// Lines for the user, on stderr. Each is one write(2), needs no lock and allocates nothing.
namespace oversub {

void set_quiet(bool quiet);

// `notice` prints no line for which this is true: those that another process has said.
void set_already_said(bool (*test)(std::string_view text));

// `listener` gets every line, even one that is not printed. It must not allocate, or wait for long.
void set_notice_listener(void (*listener)(std::string_view text, bool is_alert));

// Progress, which --quiet hides.
void notice(std::string_view text);
// For a line whose figures differ from process to process: the first on that topic is printed.
void notice_on(std::string_view topic, std::string_view text);

// Something went wrong: always shown.
void alert(std::string_view text);

// The same, and a trace shows it as memory running out. On a thread of the program, that allocates.
void alert_out_of_memory(std::string_view text);

}  // namespace oversub
