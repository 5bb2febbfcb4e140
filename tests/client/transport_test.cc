// TLS, Unix sockets and the errors that come from gRPC itself.

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <cstdlib>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "tests/client/fixtures.h"

namespace warpline {
namespace {

using absl::StatusCode;

class TransportTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(folder_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::string Path(const std::string& name) const { return folder_ + "/" + name; }

  // Writes NAME.crt, self-signed for warpline.test, and NAME.key.
  void MakeCertificate(const std::string& name) const {
    const std::string command = absl::StrCat(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=", name,
        " -addext subjectAltName=DNS:warpline.test -keyout '", Path(name), ".key' -out '",
        Path(name), ".crt' 2>/dev/null");
    ASSERT_EQ(std::system(command.c_str()), 0);  // NOLINT(bugprone-command-processor)
  }

  std::vector<std::string> ServerFlags() const {
    MakeCertificate("server");
    return {"--tls-cert", Path("server.crt"), "--tls-key", Path("server.key")};
  }

  std::string folder_ = testing::TempDir() + "warpline-XXXXXX";
};

TEST_F(TransportTest, UnixSocket) {
  const ServerProcess server({}, "unix:" + Path("socket"));
  EXPECT_THAT(Connect("unix:" + Path("socket")).Sample(OneHot()), Succeeds());
}

TEST_F(TransportTest, TlsChecksTheServersSignerAndName) {
  const ServerProcess server(ServerFlags());
  MakeCertificate("other");
  const auto call = [&](std::optional<TlsOptions> tls) {
    return Connect(server.address(), {.tls = std::move(tls)}).Sample(OneHot());
  };
  EXPECT_THAT(call({{.ca = Path("server.crt"), .server_name = "warpline.test"}}), Succeeds());
  const auto refused = Fails(StatusCode::kUnavailable, "with TLS");
  EXPECT_THAT(call({{.ca = Path("server.crt"), .server_name = "other.test"}}), refused);
  EXPECT_THAT(call({{.ca = Path("other.crt"), .server_name = "warpline.test"}}), refused);
  EXPECT_THAT(call({{.server_name = "warpline.test"}}), refused);
  EXPECT_THAT(call(std::nullopt), Fails(StatusCode::kUnavailable, "without TLS"));
}

TEST_F(TransportTest, MutualTlsPicksUpAChangedCertificate) {
  MakeCertificate("trusted");
  MakeCertificate("client");
  std::vector<std::string> flags = ServerFlags();
  flags.insert(flags.end(), {"--tls-client-ca", Path("trusted.crt")});
  const ServerProcess server(flags);
  const Client client = Connect(
      server.address(),
      {.tls = {{Path("server.crt"), Path("client.crt"), Path("client.key"), "warpline.test"}}});
  EXPECT_THAT(client.Sample(OneHot()), Fails(StatusCode::kUnavailable, "cannot reach"));

  std::filesystem::rename(Path("trusted.key"), Path("client.key"));
  std::filesystem::copy(Path("trusted.crt"), Path("client.crt"),
                        std::filesystem::copy_options::overwrite_existing);
  EXPECT_TRUE(Eventually([&] {
    absl::SleepFor(absl::Milliseconds(200));
    return client.Sample(OneHot()).ok();
  }));
}

TEST_F(TransportTest, BadTlsFilesAreNamedAtOnce) {
  EXPECT_THAT(Client::Create({.tls = {{.ca = Path("absent")}}}),
              Fails(StatusCode::kNotFound, Path("absent")));
  EXPECT_THAT(Client::Create({.tls = {{.ca = "/dev/null"}}}),
              Fails(StatusCode::kInvalidArgument, "not a PEM file"));
  EXPECT_THAT(Client::Create({.tls = {{.cert = Path("client.crt")}}}),
              Fails(StatusCode::kInvalidArgument, "go together"));
}

// Does to every call what gRPC does to one that arrives as its server stops.
class CancellingService : public grpc::CallbackGenericService {
  struct Reactor : grpc::ServerGenericBidiReactor {
    Reactor() { Finish(grpc::Status::CANCELLED); }
    void OnDone() override { delete this; }
  };
  Reactor* CreateReactor(grpc::GenericCallbackServerContext*) override { return new Reactor; }
};

TEST_F(TransportTest, AServersCancellationIsRetriedEvenInAFirstCall) {
  const std::string target = "unix:" + Path("socket");
  CancellingService service;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort(target, grpc::InsecureServerCredentials())
                          .RegisterCallbackGenericService(&service)
                          .BuildAndStart();
  const ClientOptions brief{.retry_for = absl::Milliseconds(20)};
  EXPECT_THAT(Connect(target, brief).Sample(OneHot()), Fails(StatusCode::kUnavailable, "gave up"));
  EXPECT_THAT(Connect(target, brief).Info(), Fails(StatusCode::kUnavailable, "gave up"));
}

}  // namespace
}  // namespace warpline
