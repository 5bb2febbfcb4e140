#include "server/observe/admin_server.h"

#include <microhttpd.h>

namespace warpline::server {
namespace {

constexpr unsigned kIdleSeconds = 10;

MHD_Result Answer(void* context, MHD_Connection* connection, const char* path,
                  const char* /*method*/, const char* /*version*/, const char* /*body*/,
                  size_t* /*body_bytes*/, void** /*state*/) {
  const auto& pages = *static_cast<const AdminServer::Pages*>(context);
  AdminServer::Page page{false, "try /metrics, /healthz or /readyz\n"};
  unsigned code = MHD_HTTP_NOT_FOUND;
  if (const auto found = pages.find(path); found != pages.end()) {
    page = found->second();
    code = page.ok ? MHD_HTTP_OK : MHD_HTTP_SERVICE_UNAVAILABLE;
  }
  const std::unique_ptr<MHD_Response, void (*)(MHD_Response*)> response(
      MHD_create_response_from_buffer(page.text.size(), page.text.data(), MHD_RESPMEM_MUST_COPY),
      MHD_destroy_response);
  MHD_add_response_header(response.get(), "Content-Type", "text/plain; version=0.0.4");
  return MHD_queue_response(connection, code, response.get());
}

}  // namespace

std::unique_ptr<AdminServer> AdminServer::Start(const sockaddr_storage& address, Pages pages) {
  std::unique_ptr<AdminServer> server(new AdminServer(std::move(pages)));
  const unsigned family = address.ss_family == AF_INET6 ? MHD_USE_DUAL_STACK : MHD_NO_FLAG;
  server->daemon_ =
      MHD_start_daemon(MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC | family, 0, nullptr, nullptr,
                       Answer, &server->pages_, MHD_OPTION_SOCK_ADDR, &address,
                       MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds, MHD_OPTION_END);
  return server->daemon_ == nullptr ? nullptr : std::move(server);
}

AdminServer::~AdminServer() { MHD_stop_daemon(daemon_); }

int AdminServer::port() const {
  return MHD_get_daemon_info(daemon_, MHD_DAEMON_INFO_BIND_PORT)->port;
}

}  // namespace warpline::server
