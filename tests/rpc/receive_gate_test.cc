#include "server/rpc/transport/receive_gate.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace warpline::server {
namespace {

using ::testing::ElementsAre;

TEST(ReceiveGate, GrantsInOrderWithinTheTotalAndEachConnectionsShare) {
  ReceiveGate gate(4);
  std::vector<int> granted;
  std::vector<ReceiveGate::Ticket> tickets;
  for (const char* connection : {"a", "a", "b", "c", "d", "e", "f"}) {
    const int index = static_cast<int>(tickets.size());
    tickets.push_back(gate.Enter(connection, [&granted, index] { granted.push_back(index); }));
  }
  EXPECT_THAT(granted, ElementsAre(0, 2, 3, 4));
  tickets[5] = nullptr;  // Gives up waiting.
  tickets[2] = nullptr;
  EXPECT_THAT(granted, ElementsAre(0, 2, 3, 4, 6));
  tickets[0] = nullptr;
  EXPECT_THAT(granted, ElementsAre(0, 2, 3, 4, 6, 1));
}

}  // namespace
}  // namespace warpline::server
