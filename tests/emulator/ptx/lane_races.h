// The interpreter runs a warp's lanes in lockstep, which a GPU does not promise. So that this hides
// no missing __syncwarp, it is a fault for one lane to write a byte that another reads or writes,
// unless an instruction that the lanes execute together lies between the two.
#ifndef TFBS_TESTS_EMULATOR_PTX_LANE_RACES_H_
#define TFBS_TESTS_EMULATOR_PTX_LANE_RACES_H_

#include <vector>

#include "tests/emulator/ptx/access.h"

namespace ptx {

class LaneRaces {
 public:
  void Note(const Instruction& instruction, const Access& access) {
    (access.direction == Direction::kStore ? stores_ : loads_)
        .push_back({instruction.line, access});
  }

  // Checks the accesses since the last call. Call it when the lanes meet, and when a warp stops.
  void Check() {
    if (!stores_.empty()) Compare();
    stores_.clear();
    loads_.clear();
  }

 private:
  struct Noted {
    int line;
    Access access;
  };

  void Compare() const;

  std::vector<Noted> loads_, stores_;
};

}  // namespace ptx

#endif  // TFBS_TESTS_EMULATOR_PTX_LANE_RACES_H_
