#ifndef WARPLINE_SERVER_OBSERVE_ADMIN_SERVER_H_
#define WARPLINE_SERVER_OBSERVE_ADMIN_SERVER_H_

#include <sys/socket.h>

#include <functional>
#include <map>
#include <memory>
#include <string>

struct MHD_Daemon;

namespace warpline::server {

// Plain HTTP for probes and scrapes. It serves the given pages and nothing else.
class AdminServer {
 public:
  struct Page {
    bool ok = true;  // 200 or 503.
    std::string text;
  };
  // By path. They are called on the server's own thread.
  using Pages = std::map<std::string, std::function<Page()>>;

  // Null if it cannot listen there.
  static std::unique_ptr<AdminServer> Start(const sockaddr_storage& address, Pages pages);
  ~AdminServer();

  int port() const;

 private:
  explicit AdminServer(Pages pages) : pages_(std::move(pages)) {}

  Pages pages_;
  MHD_Daemon* daemon_ = nullptr;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OBSERVE_ADMIN_SERVER_H_
