#ifndef WARPLINE_SERVER_OBSERVE_ADMIN_SERVER_H_
#define WARPLINE_SERVER_OBSERVE_ADMIN_SERVER_H_

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

struct mg_context;

namespace warpline::server {

// Plain HTTP for probes and scrapes. It serves the given pages and nothing else.
class AdminServer {
 public:
  struct Page {
    bool ok = true;  // 200 or 503.
    std::string text;
  };
  // By path. They are called on the server's own threads.
  using Pages = std::map<std::string, std::function<Page()>>;

  // `address` is a numeric HOST:PORT.
  static absl::StatusOr<std::unique_ptr<AdminServer>> Start(const std::string& address,
                                                            Pages pages);
  ~AdminServer();

  int port() const;

 private:
  explicit AdminServer(Pages pages) : pages_(std::move(pages)) {}

  Pages pages_;
  mg_context* context_ = nullptr;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OBSERVE_ADMIN_SERVER_H_
