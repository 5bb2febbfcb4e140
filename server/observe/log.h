#ifndef WARPLINE_SERVER_OBSERVE_LOG_H_
#define WARPLINE_SERVER_OBSERVE_LOG_H_

#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

namespace spdlog {
class logger;
}

namespace warpline::server {

// One line for each event, on standard error. Thread-safe.
class Log {
 public:
  enum class Level { kDebug = 1, kInfo, kWarning, kError };
  enum class Format { kText, kJson };

  // Text may be a caller's: it is shortened, quoted and escaped to ASCII. Empty text is left out.
  struct Field {
    const char* name;
    std::variant<std::string, int64_t> value;
  };

  Log(Level level, Format format);

  bool enabled(Level level) const { return level >= level_; }

  // `event` is a literal that needs no escaping.
  void Write(Level level, const char* event, const std::vector<Field>& fields = {}) const;

 private:
  const Level level_;
  const Format format_;
  const std::shared_ptr<spdlog::logger> logger_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OBSERVE_LOG_H_
