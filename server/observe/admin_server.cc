#include "server/observe/admin_server.h"

#include <civetweb.h>

#include "absl/strings/str_cat.h"

namespace warpline::server {
namespace {

int Answer(mg_connection* connection) {
  const mg_request_info& request = *mg_get_request_info(connection);
  const auto& pages = *static_cast<const AdminServer::Pages*>(request.user_data);
  const auto found = pages.find(request.local_uri == nullptr ? "" : request.local_uri);
  if (found == pages.end()) {
    mg_send_http_error(connection, 404, "%s", "try /metrics, /healthz or /readyz");
    return 404;
  }
  const AdminServer::Page page = found->second();
  if (!page.ok) {
    mg_send_http_error(connection, 503, "%s", page.text.c_str());
    return 503;
  }
  mg_send_http_ok(connection, "text/plain; version=0.0.4; charset=utf-8", page.text.size());
  mg_write(connection, page.text.data(), page.text.size());
  return 200;
}

}  // namespace

absl::StatusOr<std::unique_ptr<AdminServer>> AdminServer::Start(const std::string& address,
                                                                Pages pages) {
  std::unique_ptr<AdminServer> server(new AdminServer(std::move(pages)));
  // "+" makes the IPv6 wildcard take IPv4 too, as gRPC's does.
  const std::string ports = address.starts_with("[::]:") ? "+" + address.substr(5) : address;
  // The short timeout frees threads that idle connections hold before a probe gives up.
  const char* options[] = {"listening_ports",    ports.c_str(), "num_threads", "8",
                           "request_timeout_ms", "1000",        nullptr};
  mg_callbacks callbacks = {};
  callbacks.begin_request = Answer;
  mg_init_library(0);
  server->context_ = mg_start(&callbacks, &server->pages_, options);
  if (server->context_ == nullptr) {
    return absl::UnavailableError(absl::StrCat("--admin-listen: cannot listen on ", address,
                                               "; is the port already in use?"));
  }
  return server;
}

AdminServer::~AdminServer() {
  mg_stop(context_);
  mg_exit_library();
}

int AdminServer::port() const {
  mg_server_port port = {};
  mg_get_server_ports(context_, 1, &port);
  return port.port;
}

}  // namespace warpline::server
