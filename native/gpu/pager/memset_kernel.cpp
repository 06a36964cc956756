#include "gpu/pager/memset_kernel.h"

namespace oversub {
namespace {

constexpr Bytes kMemsetThreads = 256, kBytesOfThread = 16;

// Each thread has 16 aligned bytes. At the two ends it writes them one by one.
constexpr char kMemsetPtx[] = R"(
.version 6.0
.target sm_50
.address_size 64

.visible .entry oversub_memset(.param .u64 address, .param .u64 size, .param .u32 pattern)
{
  .reg .pred done, whole;
  .reg .u32 block, index, word, shift, part;
  .reg .u64 start, end, place, stop, offset;

  ld.param.u64 start, [address];
  ld.param.u64 end, [size];
  ld.param.u32 word, [pattern];
  add.u64 end, start, end;
  mov.u32 block, %ctaid.x;
  mov.u32 index, %tid.x;
  and.b64 place, start, -16;
  mad.wide.u32 place, block, 4096, place;
  mad.wide.u32 place, index, 16, place;
  add.u64 stop, place, 16;
  max.u64 place, place, start;
  min.u64 stop, stop, end;
  sub.u64 offset, stop, place;
  setp.eq.u64 whole, offset, 16;
  @!whole bra next_byte;
  st.global.v4.u32 [place], {word, word, word, word};
  ret;
next_byte:
  setp.ge.u64 done, place, stop;
  @done ret;
  cvt.u32.u64 shift, place;
  and.b32 shift, shift, 3;
  shl.b32 shift, shift, 3;
  shr.u32 part, word, shift;
  st.global.u8 [place], part;
  add.u64 place, place, 1;
  bra next_byte;
}
)";

}  // namespace

MemsetKernel::MemsetKernel() {
  CUmodule module;
  OVERSUB_CU(cuModuleLoadData, &module, kMemsetPtx);
  module_.reset(module);
  OVERSUB_CU(cuModuleGetFunction, &function_, module, kName);
}

CUresult MemsetKernel::launch(Extent range, std::uint32_t pattern, CUstream stream) const {
  constexpr Bytes kBytesOfBlock = kMemsetThreads * kBytesOfThread;
  const Bytes span = range.end() - round_down(range.address, kBytesOfThread);
  const auto blocks = static_cast<unsigned>(round_up(span, kBytesOfBlock) / kBytesOfBlock);
  void* arguments[] = {&range.address, &range.size, &pattern};
  return driver().cuLaunchKernel(function_, blocks, 1, 1, kMemsetThreads, 1, 1, 0, stream,
                                 arguments, nullptr);
}

}  // namespace oversub
