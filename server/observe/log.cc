#include "server/observe/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"

namespace warpline::server {
namespace {

constexpr size_t kLongestText = 400;

std::string Literal(int64_t number) { return absl::StrCat(number); }

std::string Literal(const std::string& text) {
  if (text.empty()) return "";
  const nlohmann::json value =
      text.size() > kLongestText ? text.substr(0, kLongestText) + "..." : text;
  return value.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

}  // namespace

Log::Log(Level level, Format format)
    : level_(level),
      format_(format),
      logger_(std::make_shared<spdlog::logger>("warpline",
                                               std::make_shared<spdlog::sinks::stderr_sink_mt>())) {
  logger_->set_level(spdlog::level::trace);
  logger_->set_pattern(format == Format::kJson
                           ? R"({"time":"%Y-%m-%dT%H:%M:%S.%fZ","level":"%l",%v})"
                           : "%Y-%m-%dT%H:%M:%S.%fZ %l %v",
                       spdlog::pattern_time_type::utc);
}

void Log::Write(Level level, const char* event, const std::vector<Field>& fields) const {
  static_assert(static_cast<int>(Level::kDebug) == spdlog::level::debug &&
                static_cast<int>(Level::kError) == spdlog::level::err);
  if (!enabled(level)) return;
  const bool json = format_ == Format::kJson;
  std::string line = json ? absl::StrCat(R"("event":")", event, "\"") : event;
  for (const Field& field : fields) {
    const std::string value = std::visit([](const auto& one) { return Literal(one); }, field.value);
    if (value.empty()) continue;
    absl::StrAppend(&line, json ? ",\"" : " ", field.name, json ? "\":" : "=", value);
  }
  logger_->log(static_cast<spdlog::level::level_enum>(level), spdlog::string_view_t(line));
}

}  // namespace warpline::server
