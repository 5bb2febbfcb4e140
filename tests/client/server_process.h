#ifndef WARPLINE_TESTS_CLIENT_SERVER_PROCESS_H_
#define WARPLINE_TESTS_CLIENT_SERVER_PROCESS_H_

#include <sys/types.h>

#include <string>
#include <vector>

namespace warpline {

// The warpline-server that is beside this program, running as its child on the CPU back end.
// Throws if it cannot start.
class ServerProcess {
 public:
  explicit ServerProcess(std::vector<std::string> flags = {}, std::string listen = "127.0.0.1:0");
  ServerProcess(const ServerProcess&) = delete;
  ~ServerProcess();

  const std::string& address() const { return address_; }

  // Starts it again after Stop, at the same address and with an empty store.
  void Start();
  // Signals it and waits for it to exit.
  void Stop(int signal);
  void Freeze() const;
  void Thaw() const;

 private:
  const std::vector<std::string> flags_;
  std::string address_;
  pid_t pid_ = 0;
  int output_ = -1;
};

}  // namespace warpline

#endif  // WARPLINE_TESTS_CLIENT_SERVER_PROCESS_H_
