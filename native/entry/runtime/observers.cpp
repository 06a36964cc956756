#include "base/observers.h"

#include "entry/runtime/launch_group.h"
#include "host/libraries/advice.h"
#include "observe/attribution/holders.h"
#include "observe/attribution/origin.h"
#include "observe/attribution/out_of_memory.h"
#include "observe/trace/trace.h"

namespace oversub::runtime {
namespace {

Message describe_host_holders() {
  return Message("%s%s", host::advise_on_libraries().text.c_str(),
                 attribution::describe_host_holders().c_str());
}

// Before any other code of ours, since Python, the driver and the replay each enter elsewhere.
[[gnu::constructor(101)]] void connect_observers() {
  set_observers({.host_array_made = attribution::host_array_made,
                 .host_array_gone = attribution::host_array_gone,
                 .small_blocks_sampled = attribution::small_blocks_sampled,
                 .ran_out_of_memory = attribution::ran_out_of_memory,
                 .host_arrays_paged = launch_group::report_host_arrays,
                 .is_tracing = trace::on,
                 .moved = trace::moved,
                 .stalled = trace::stalled,
                 .describe_host_holders = describe_host_holders,
                 .describe_gpu_holders = [] { return attribution::describe_gpu_holders(); },
                 .describe_host_array = attribution::describe_host_array,
                 .describe_other_processes = attribution::describe_other_processes,
                 .name_caller = [] { return std::string(attribution::find_origin().library); }});
}

}  // namespace
}  // namespace oversub::runtime
