#pragma once

namespace oversub::digest_kernel {

inline constexpr unsigned kBlocks = 128;
inline constexpr unsigned kThreads = 256;
// Each block has a contiguous share of the data, of which a thread reads four words in each step.
inline constexpr unsigned kBytesPerStep = kBlocks * kThreads * 16;
// A block's result: for each half, the sums over its threads of their four 16-bit limbs.
inline constexpr unsigned kSumsPerBlock = 8;

// oversub_digest(data, steps, keys, sums). `keys` holds 2 for each thread, then 8 for each step.
// It is PTX so that the package builds without a CUDA compiler.
inline constexpr char kPtx[] = R"(
.version 6.0
.target sm_50
.address_size 64

// Some 64-bit number that is congruent to high * 2^64 + low, modulo 2^64 - 59.
.func (.reg .u64 folded) fold(.reg .u64 high, .reg .u64 low)
{
  .reg .u64 carry;
  mad.lo.cc.u64 folded, high, 59, low;
  madc.hi.u64 carry, high, 59, 0;
  mad.lo.cc.u64 folded, carry, 59, folded;
  addc.u64 carry, 0, 0;
  mad.lo.u64 folded, carry, 59, folded;
  ret;
}

// Adds the limbs of (high * 2^64 + low) * key to four counters in shared memory.
.func add_limbs(.reg .u64 high, .reg .u64 low, .reg .u64 key, .reg .u64 counters)
{
  .reg .u64 value, product_high, product_low;
  .reg .u32 word<2>, limb;
  call (value), fold, (high, low);
  mul.hi.u64 product_high, value, key;
  mul.lo.u64 product_low, value, key;
  call (value), fold, (product_high, product_low);
  mov.b64 {word0, word1}, value;
  and.b32 limb, word0, 0xffff;
  red.shared.add.u32 [counters], limb;
  shr.u32 limb, word0, 16;
  red.shared.add.u32 [counters + 4], limb;
  and.b32 limb, word1, 0xffff;
  red.shared.add.u32 [counters + 8], limb;
  shr.u32 limb, word1, 16;
  red.shared.add.u32 [counters + 12], limb;
  ret;
}

.visible .entry oversub_digest(.param .u64 data, .param .u32 steps, .param .u64 keys,
                               .param .u64 sums)
{
  .shared .align 4 .u32 block_sums[8];
  .reg .pred writer, more;
  .reg .u32 thread, block, index, left, word<4>, total;
  .reg .u64 source, step_keys, thread_keys, counters, own_counter, target;
  .reg .u64 low<2>, high<2>, key<2>, wide;

  mov.u32 thread, %tid.x;
  mov.u32 block, %ctaid.x;
  mov.u64 counters, block_sums;
  mad.wide.u32 own_counter, thread, 4, counters;
  setp.lt.u32 writer, thread, 8;
  @writer st.shared.u32 [own_counter], 0;
  bar.sync 0;

  ld.param.u64 source, [data];
  ld.param.u32 left, [steps];
  ld.param.u64 step_keys, [keys];
  mul.lo.u32 index, block, left;
  mad.lo.u32 index, index, 256, thread;
  mad.wide.u32 source, index, 16, source;
  mad.wide.u32 thread_keys, thread, 16, step_keys;
  add.u64 step_keys, step_keys, 4096;
  mov.u64 low0, 0;
  mov.u64 high0, 0;
  mov.u64 low1, 0;
  mov.u64 high1, 0;

STEP:
  ld.global.cs.v4.u32 {word0, word1, word2, word3}, [source];

  ld.global.v2.u64 {key0, key1}, [step_keys];
  cvt.u64.u32 wide, word0;
  mad.lo.cc.u64 low0, wide, key0, low0;
  madc.hi.u64 high0, wide, key0, high0;
  mad.lo.cc.u64 low1, wide, key1, low1;
  madc.hi.u64 high1, wide, key1, high1;

  ld.global.v2.u64 {key0, key1}, [step_keys + 16];
  cvt.u64.u32 wide, word1;
  mad.lo.cc.u64 low0, wide, key0, low0;
  madc.hi.u64 high0, wide, key0, high0;
  mad.lo.cc.u64 low1, wide, key1, low1;
  madc.hi.u64 high1, wide, key1, high1;

  ld.global.v2.u64 {key0, key1}, [step_keys + 32];
  cvt.u64.u32 wide, word2;
  mad.lo.cc.u64 low0, wide, key0, low0;
  madc.hi.u64 high0, wide, key0, high0;
  mad.lo.cc.u64 low1, wide, key1, low1;
  madc.hi.u64 high1, wide, key1, high1;

  ld.global.v2.u64 {key0, key1}, [step_keys + 48];
  cvt.u64.u32 wide, word3;
  mad.lo.cc.u64 low0, wide, key0, low0;
  madc.hi.u64 high0, wide, key0, high0;
  mad.lo.cc.u64 low1, wide, key1, low1;
  madc.hi.u64 high1, wide, key1, high1;

  add.u64 source, source, 4096;
  add.u64 step_keys, step_keys, 64;
  sub.u32 left, left, 1;
  setp.ne.u32 more, left, 0;
  @more bra STEP;

  ld.global.v2.u64 {key0, key1}, [thread_keys];
  call add_limbs, (high0, low0, key0, counters);
  add.u64 counters, counters, 16;
  call add_limbs, (high1, low1, key1, counters);
  bar.sync 0;

  ld.param.u64 target, [sums];
  mad.lo.u32 index, block, 8, thread;
  mad.wide.u32 target, index, 4, target;
  @writer ld.shared.u32 total, [own_counter];
  @writer st.global.u32 [target], total;
  ret;
}
)";

}  // namespace oversub::digest_kernel
