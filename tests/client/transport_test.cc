// TLS, Unix sockets and the errors that come from gRPC itself.

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <sys/mman.h>

#include <cstdlib>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "client/transport/liveness.h"
#include "client/transport/target.h"
#include "client/transport/transport.h"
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

// The write fills the socket, where gRPC cannot cancel it.
TEST_F(TransportTest, AWriteToAPausedServerEndsAtItsDeadlineAndReleasesTheMemory) {
  constexpr int64_t kRows = 64, kColumns = 1 << 17, kBytes = kRows * kColumns * 4;
  std::filesystem::create_symlink(Path("socket"), Path("link"));
  for (const std::string& listen : {"unix:" + Path("socket"), std::string("127.0.0.1:0")}) {
    const ServerProcess server({}, listen);
    // As from another container, where the socket has another path.
    const std::string target =
        listen.starts_with("unix:") ? "unix:" + Path("link") : server.address();
    void* memory = mmap(nullptr, kBytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const SampleArgs args{.logits = {{DType::kF32, kRows, kColumns, memory}}, .top_k = {1}};
    absl::Time start;
    {
      const Client client = Connect(target, {.connections = 2, .piece_bytes = 16 << 20});
      for (int i = 0; i < 4; ++i) ASSERT_THAT(client.Sample(args), Succeeds());
      server.Freeze();
      start = absl::Now();
      EXPECT_THAT(client.Sample(args, {.timeout = absl::Milliseconds(300)}),
                  Fails(StatusCode::kDeadlineExceeded, ""));
      munmap(memory, kBytes);
    }
    EXPECT_LT(absl::Now() - start, absl::Seconds(4)) << listen;
    server.Thaw();
  }
}

TEST(SocketsTest, AChannelSeesAndCutsOnlyItsOwnConnection) {
  const ServerProcess server;
  const auto transport = client::Transport::Create({.target = server.address()}).value();
  const client::Channel one = transport->NewChannel(), other = transport->NewChannel();
  client::CallContext call({.timeout = absl::Seconds(30)});
  const auto kept = transport->OpenRun(call, other).value();
  EXPECT_EQ(one->sockets->Count(), 0);
  const auto cut = transport->OpenRun(call, one).value();
  EXPECT_EQ(one->sockets->Count(), 1);
  EXPECT_GT(one->sockets->Measure(cut->peer()).received, 0);

  one->sockets->Cut(cut->peer());
  EXPECT_THAT(cut->Receive(call), Fails(StatusCode::kUnavailable, ""));
  client::CallContext brief({.timeout = absl::Milliseconds(100)});
  EXPECT_THAT(kept->Receive(brief), Fails(StatusCode::kDeadlineExceeded, ""));
}

TEST(TargetTest, OnlyLoopbackAndUnixTargetsAreLocal) {
  for (const char* target :
       {"localhost:1", "LocalHost.:1", "a.localhost:1", "127.0.0.1:1", "127.9.8.7:1", "0.0.0.0:1",
        "[::1]:1", "[::ffff:127.0.0.1]:1", "dns:///localhost:1", "dns:localhost:1",
        "ipv4:127.0.0.1:1,127.0.0.2:1", "ipv6:[::1]:1,[::1]:2", "unix:/a", "unix-abstract:a"}) {
    EXPECT_TRUE(client::IsLocal(target)) << target;
  }
  for (const char* target :
       {"gpu:1", "localhost.example:1", "127.0.0.1.example:1", "[2001:db8::1]:1",
        "ipv4:192.0.2.1:1,192.0.2.2:1", "dns://127.0.0.1:53/gpu:1"}) {
    EXPECT_FALSE(client::IsLocal(target)) << target;
  }
}

TEST(TargetTest, CountsTheReplicasThatItLists) {
  const auto count = [](const char* target) {
    return client::CountListed(target, absl::InfiniteFuture());
  };
  EXPECT_EQ(count("ipv4:127.0.0.1:1,127.0.0.1:2,127.0.0.1:1"), 2);
  EXPECT_EQ(count("dns:///localhost:1"), 1);  // Even where it has an IPv6 address too.
  for (const char* unknown : {"localhost:1", "unix:a,b", "dns://127.0.0.1:53/localhost:1"}) {
    EXPECT_EQ(count(unknown), 0) << unknown;
  }
}

// The second at which a wait is given up, with a limit of 10 s.
int GivesUpAt(const std::function<client::Traffic(uint64_t second)>& traffic, bool heard_elsewhere,
              int64_t sent = 0) {
  const absl::Time start = absl::UnixEpoch();
  client::Silence silence(start, absl::Seconds(10), sent);
  for (int second = 0; second < 1000; ++second) {
    const absl::Time now = start + absl::Seconds(second);
    if (!silence.Update(now, traffic(second), heard_elsewhere ? now : start).ok()) return second;
  }
  return -1;
}

TEST(SilenceTest, OnlyRealProgressKeepsAWaitAlive) {
  using client::Traffic;
  const auto slow_upload = [](uint64_t t) { return Traffic{true, 0, 5000 * t, 1 << 20}; };
  const auto answered_pings = [](uint64_t t) { return Traffic{true, t / 6 * 17, t / 6 * 17, 0}; };
  const auto small_writes_to_a_paused_server = [](uint64_t t) {
    return Traffic{true, 0, 99 * t, 0};
  };
  const auto stuck = [](uint64_t) { return Traffic{true, 0, 0, 1 << 20}; };
  EXPECT_EQ(GivesUpAt(slow_upload, false), -1);
  EXPECT_EQ(GivesUpAt(answered_pings, false), -1);
  EXPECT_EQ(GivesUpAt(small_writes_to_a_paused_server, false), 10);
  EXPECT_EQ(GivesUpAt(stuck, false), 10);
  EXPECT_EQ(GivesUpAt(stuck, true), 20);
  EXPECT_EQ(GivesUpAt(small_writes_to_a_paused_server, true), 20);
  const auto sockets_closing = [](uint64_t t) {
    return Traffic{.backlog = (1 << 20) - static_cast<int64_t>(t), .sockets = t};
  };
  EXPECT_EQ(GivesUpAt(sockets_closing, false), 10);
  const auto all_taken = [](uint64_t) { return Traffic{true, 0, 2 << 20, 0}; };
  EXPECT_EQ(GivesUpAt(all_taken, true, 2 << 20), 60);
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

// A call is cut into a piece for each connection, down to a quarter of `piece_bytes`.
TEST_F(TransportTest, TlsSpreadsALargeCallOverTwiceTheConnections) {
  const ServerProcess plain, secure(ServerFlags());
  const std::vector<float> logits(32 * 1024);
  const SampleArgs args{.logits = {{DType::kF32, 32, 1024, logits.data()}}, .top_k = {1}};
  ClientOptions options{.piece_bytes = 32 << 10};
  EXPECT_EQ(Connect(plain.address(), options).Sample(args).value().timing.pieces, 8);
  options.tls = {.ca = Path("server.crt"), .server_name = "warpline.test"};
  EXPECT_EQ(Connect(secure.address(), options).Sample(args).value().timing.pieces, 16);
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
