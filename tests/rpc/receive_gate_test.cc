#include "server/rpc/transport/receive_gate.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>

namespace warpline::server {
namespace {

using ::testing::ElementsAre;

class ReceiveGateTest : public ::testing::Test {
 protected:
  // Each letter is a call on the connection of that name.
  void Enter(ReceiveGate& gate, std::string_view connections) {
    for (const char connection : connections) {
      const int index = static_cast<int>(tickets_.size());
      tickets_.push_back(gate.Enter({connection}, [this, index] { granted_.push_back(index); }));
    }
  }

  ReceiveGate four_{4};
  ReceiveGate sixteen_{16};
  std::vector<int> granted_;
  std::deque<ReceiveGate::Ticket> tickets_;
};

TEST_F(ReceiveGateTest, GrantsInOrderWithinTheTotalAndEachConnectionsShare) {
  Enter(four_, "aabcdef");
  EXPECT_THAT(granted_, ElementsAre(0, 2, 3, 4));
  tickets_[5] = {};  // Gives up waiting.
  tickets_[2] = {};
  EXPECT_THAT(granted_, ElementsAre(0, 2, 3, 4, 6));
  tickets_[0] = {};
  EXPECT_THAT(granted_, ElementsAre(0, 2, 3, 4, 6, 1));
}

TEST_F(ReceiveGateTest, EightBusyConnectionsLeaveSlotsForOthers) {
  Enter(sixteen_, "aaaaabbbbbcccddeeffgghh");
  EXPECT_THAT(granted_, ElementsAre(0, 1, 2, 3, 5, 6, 7, 8, 10, 13, 15, 17, 19, 21));
  Enter(sixteen_, "x");
  EXPECT_EQ(granted_.back(), 23);
}

TEST_F(ReceiveGateTest, EachConnectionReadsOneSmallCallAtATimeWithoutASlot) {
  Enter(four_, "abcdxxy");
  for (const int small : {4, 5}) four_.NoteSmall(tickets_[small]);
  EXPECT_THAT(granted_, ElementsAre(0, 1, 2, 3, 4));
  tickets_[4] = {};
  EXPECT_THAT(granted_, ElementsAre(0, 1, 2, 3, 4, 5));
  tickets_[5] = {};
  EXPECT_THAT(granted_, ElementsAre(0, 1, 2, 3, 4, 5));
  tickets_[0] = {};
  EXPECT_THAT(granted_, ElementsAre(0, 1, 2, 3, 4, 5, 6));
}

}  // namespace
}  // namespace warpline::server
