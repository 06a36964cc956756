#pragma once

#include <cstdint>

namespace oversub::scan_kernel {

inline constexpr unsigned kThreads = 256;
inline constexpr unsigned kPieceSize = 65536;  // At most.

// What one block reads.
struct Piece {
  std::uint64_t address;
  std::uint32_t words;
  std::uint32_t has_address;  // The result.
};

// oversub_scan(pieces, live, base, size, copies) marks each piece that has a word in [base, base +
// size) whose bit in `live` is set. There is a bit for every 2 MiB. If `copies` is not null, it
// copies the pieces there instead, kPieceSize apart: the driver's copies would queue behind
// page-outs.
inline constexpr char kPtx[] = R"(
.version 6.0
.target sm_50
.address_size 64

.visible .entry oversub_scan(.param .u64 pieces, .param .u64 live, .param .u64 base,
                             .param .u64 size, .param .u64 copies)
{
  .reg .pred stop, copying;
  .reg .u32 block, index, words, bits, bit;
  .reg .u64 piece, start, place, offset, first, length, bitmap, copy, target;

  ld.param.u64 piece, [pieces];
  ld.param.u64 bitmap, [live];
  ld.param.u64 first, [base];
  ld.param.u64 length, [size];
  mov.u32 block, %ctaid.x;
  mad.wide.u32 piece, block, 16, piece;
  ld.global.u64 start, [piece];
  ld.global.u32 words, [piece + 8];
  ld.param.u64 copy, [copies];
  setp.ne.u64 copying, copy, 0;
  mad.wide.u32 copy, block, 65536, copy;
  mov.u32 index, %tid.x;

WORD:
  setp.ge.u32 stop, index, words;
  @stop ret;
  mad.wide.u32 place, index, 8, start;
  mad.wide.u32 target, index, 8, copy;
  add.u32 index, index, 256;
  ld.global.cs.u64 offset, [place];
  @copying st.global.u64 [target], offset;
  @copying bra WORD;
  sub.u64 offset, offset, first;
  setp.ge.u64 stop, offset, length;
  @stop bra WORD;

  shr.u64 place, offset, 24;
  add.u64 place, place, bitmap;
  ld.global.u8 bits, [place];
  shr.u64 offset, offset, 21;
  cvt.u32.u64 bit, offset;
  and.b32 bit, bit, 7;
  shr.u32 bits, bits, bit;
  and.b32 bits, bits, 1;
  setp.eq.u32 stop, bits, 0;
  @stop bra WORD;

  st.global.u32 [piece + 12], bits;
  ret;
}
)";

}  // namespace oversub::scan_kernel
