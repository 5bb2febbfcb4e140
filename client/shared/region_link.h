#ifndef WARPLINE_CLIENT_SHARED_REGION_LINK_H_
#define WARPLINE_CLIENT_SHARED_REGION_LINK_H_

#include <sys/un.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "client/runtime/call_context.h"
#include "proto/region_socket.h"

namespace warpline::client {

// The client's end of a server's socket for regions. It connects when it is first needed, and again
// when the server has changed. It has no errors: bytes that cannot be shared go through gRPC.
// Thread-safe.
class RegionLink {
 public:
  // Stands for one connection, and so for the regions that were added on it.
  using Epoch = uint64_t;

  RegionLink(sockaddr_un address, std::string key) : address_(address), key_(std::move(key)) {}

  // Gives `replica` the memfd as region `number`, unless it has it. An empty `replica` means any.
  // Returns nothing if the replica does not have it in the end.
  std::optional<Epoch> Add(CallContext& call, const std::string& replica, uint64_t number,
                           int descriptor);

  // Does not wait.
  void Remove(uint64_t number);

  // Whether that connection has closed.
  bool Lost(Epoch epoch);

 private:
  struct Answer {
    bool came = false;
    bool added = false;
    absl::Time since;  // When the question was asked.
  };

  // These need the lock.
  void Connect();
  void Disconnect();
  // Asks about `number`: to add it if there is a descriptor, and otherwise to remove it.
  bool Ask(uint64_t number, int descriptor);
  void ReadAnswers();

  const sockaddr_un address_;
  const std::string key_;
  std::mutex mutex_;
  std::shared_ptr<const Descriptor> socket_;  // Waiters keep it open.
  Epoch epoch_ = 0;
  absl::Time last_try_ = absl::InfinitePast();
  std::string replica_;                 // Empty until its first answer.
  std::deque<uint64_t> asked_;          // The numbers of unanswered questions, in order.
  std::map<uint64_t, Answer> answers_;  // To the questions that add, by number.
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_SHARED_REGION_LINK_H_
