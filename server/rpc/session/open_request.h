#ifndef WARPLINE_SERVER_RPC_SESSION_OPEN_REQUEST_H_
#define WARPLINE_SERVER_RPC_SESSION_OPEN_REQUEST_H_

#include <deque>
#include <functional>
#include <memory>

#include "server/engine/engine.h"
#include "server/rpc/protocol.h"
#include "server/rpc/services.h"

namespace warpline::server {

// A request that has not had its last reply. It gives its jobs to the engine one after another.
// For its call's tasks alone.
class OpenRequest {
 public:
  // Gets the last reply, and how the request went. It destroys the request.
  using OnOver = std::function<void(OpenRequest&, Reply, const Outcome&)>;

  OpenRequest(const Request& request, const char* operation, Engine& engine, Call& call,
              OnOver on_over);

  uint64_t tag() const { return tag_; }
  Clock::time_point deadline() const { return deadline_; }
  // The first failure. A request that has one ends once its running job does.
  const absl::Status& status() const { return outcome_.status; }
  bool running() const { return running_; }
  // When it last got jobs, or one of them ended.
  Clock::time_point last_progress() const { return last_progress_; }

  // `hold` is kept until these jobs have run.
  void Add(Jobs jobs, const Call::Hold& hold = {});

  // Either may end the request. Advance starts the next job; with none left and no more to come,
  // it finishes.
  void Advance();
  void Fail(const absl::Status& error);

  Call::Hold hold;  // For the request itself and its replies.
  Work::Finish finish;
  bool awaits_messages = false;  // Whether more jobs are to come.

 private:
  struct Step {
    std::shared_ptr<Job> job;
    Call::Hold hold;
  };

  void OnJobDone(const absl::Status& status, const Timing& timing);
  void End();

  Engine& engine_;
  Call& call_;
  const OnOver on_over_;
  const uint64_t tag_;
  const bool bundled_;
  const Clock::time_point arrival_ = Clock::now();
  Clock::time_point deadline_;
  Clock::time_point last_progress_ = arrival_;
  Outcome outcome_;
  std::deque<Step> steps_;
  bool running_ = false;  // Whether the first step is with the engine.
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_SESSION_OPEN_REQUEST_H_
