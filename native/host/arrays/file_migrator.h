#pragma once

#include "base/message.h"
#include "host/arrays/region.h"

namespace oversub::host {

// Moves ordinary arrays, and pages that were written since a fork, into files at the same address.
// Used by the evictor's thread only.
class Mover {
 public:
  // Stops the program meanwhile, so keep `bytes` small. Returns whether anything moved.
  bool move(Bytes bytes);

 private:
  struct Move {
    Segment* segment;
    std::shared_ptr<Extent> from;  // not to be freed while the world is stopped
    std::shared_ptr<Extent> to;
  };

  void choose(const Mappings&);
  void choose_from(const std::shared_ptr<Region>&, const Mappings&);
  void add_untouched_after(Region&, std::size_t index, const Mappings&);
  bool carry_out(Mappings&);

  std::vector<Move> moves_;
  Bytes wanted_ = 0;
  // A pass that writes is most likely just past what moved last.
  SegmentRef moved_last_;
  Duration time_to_stop_{};
  bool explained_ = false;
};

// False if something but the disk is likely to keep them in RAM.
bool arrays_seem_able_to_move();

// For messages: a clause, if something but the disk keeps arrays in RAM, or else "".
Message what_keeps_arrays_in_ram();

}  // namespace oversub::host
