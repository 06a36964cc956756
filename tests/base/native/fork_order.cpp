// Registers fork handlers out of order, each of which notes a letter as it runs.
#include <string>

#include "base/fork_handlers.cpp"

using namespace oversub;

static std::string g_log;

template <char kLetter>
void note() {
  g_log += kLetter;
}

extern "C" void register_handlers() {
  on_fork(ForkStage::kTrace, {note<'T'>, note<'t'>, note<'2'>});
  const auto register_late = [] {
    note<'H'>();
    on_fork(ForkStage::kProcessTables, {note<'!'>, note<'!'>, note<'!'>});
  };
  on_fork(ForkStage::kHost, {register_late, note<'h'>, note<'0'>});
  on_fork(ForkStage::kGpu, {note<'G'>, nullptr, note<'1'>});
}

extern "C" const char* handlers_run() { return g_log.c_str(); }
