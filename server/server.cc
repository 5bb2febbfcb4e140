#include "server/server.h"

#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/grpc_setup.h"
#include "server/base/random.h"
#include "server/observe/admin_server.h"
#include "server/ops/preload.h"
#include "server/ops/table.h"
#include "server/rpc/region_listener.h"
#include "server/rpc/transport/listener.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

using Streams = std::vector<std::vector<std::unique_ptr<Stream>>>;

// Long enough for the errors of pending calls to leave.
constexpr Seconds kFatalGrace(1);
// For launches that are under way when the drain ends.
constexpr Seconds kLaunchGrace(2);

absl::Status Annotate(absl::string_view context, const absl::Status& status) {
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  return signals;
}

// The first line is the event. The rest, a list to choose from, is unreadable once escaped and cut.
void ReportFailureToStart(std::string message, const Config& config, const Log& log) {
  std::string list;
  if (const size_t end = message.find('\n');
      end != std::string::npos && config.log_format == Log::Format::kText) {
    list = message.substr(end + 1) + "\n";
    message.resize(end);
  }
  log.Write(Log::Level::kError, "cannot start", {{"error", message}});
  std::fputs(list.c_str(), stderr);
}

absl::StatusOr<std::optional<Address>> CheckAdminFlag(const Config& config) {
  if (config.admin_listen.empty()) return std::nullopt;
  WARPLINE_ASSIGN_OR_RETURN(Address address, ResolveAddress("--admin-listen", config.admin_listen));
  if (address.port < 0) return absl::InvalidArgumentError("--admin-listen: expected HOST:PORT");
  WARPLINE_RETURN_IF_ERROR(CheckFree("--admin-listen", address));
  return address;
}

absl::StatusOr<Streams> OpenStreams(const Hardware& hardware, int lanes) {
  Streams streams(hardware.backend->devices().size());
  for (int device = 0; device < std::ssize(streams); ++device) {
    for (int lane = 0; lane < lanes; ++lane) {
      auto stream = hardware.backend->CreateStream(device);
      WARPLINE_RETURN_IF_ERROR(Annotate(
          absl::StrCat("cannot open lane ", lane + 1, " of --lanes ", lanes), stream.status()));
      streams[device].push_back(*std::move(stream));
    }
    if (hardware.reference == nullptr) continue;
    WARPLINE_ASSIGN_OR_RETURN(const auto reference, hardware.reference->CreateStream(0));
    for (const Operation& operation : Operations()) {
      if (operation.self_check == nullptr) continue;
      WARPLINE_RETURN_IF_ERROR(
          Annotate(absl::StrCat("device ", device, " failed its self-check"),
                   operation.self_check(*streams[device].front(), *reference)));
    }
  }
  return streams;
}

// The size of the store, given the flag and what the lanes have left of a device. "auto" leaves a
// quarter of that, since cuBLASLt loads code as it goes, and a desktop's screen needs memory too.
absl::StatusOr<int64_t> StoreBytes(int64_t flag, int64_t free) {
  constexpr int64_t kStep = int64_t{64} << 20;
  const int64_t bytes = flag != 0 ? flag : std::min(int64_t{8} << 30, free / 4 * 3 / kStep * kStep);
  if (bytes > 0 && bytes <= free) return bytes;
  return absl::ResourceExhaustedError(absl::StrCat(
      "the GPU has ", free >> 20, " MiB free after the lanes, which is too little for ",
      flag != 0 ? absl::StrCat("--max-weights-bytes (", flag >> 20, " MiB); lower that or --lanes")
                : "a store; lower --lanes"));
}

absl::StatusOr<std::unique_ptr<WeightStore>> OpenStore(Backend& backend, int64_t capacity) {
  StoreMemory memory;
  for (int device = 0; device < std::ssize(backend.devices()); ++device) {
    auto block = backend.Allocate(device, capacity);
    WARPLINE_RETURN_IF_ERROR(Annotate(
        absl::StrCat("cannot reserve --max-weights-bytes (", capacity, ")"), block.status()));
    memory.push_back(*std::move(block));
  }
  return std::make_unique<WeightStore>(std::move(memory), capacity);
}

// Members are in the order in which they depend on each other.
class Server {
 public:
  Server(Config config, const Log& log)
      : config_(std::move(config)),
        log_(log),
        admitted_(config_.limits.max_admitted_bytes, "--max-admitted-bytes", "bytes") {}

  absl::Status Start(const OpenHardware& open_hardware) {
    WARPLINE_ASSIGN_OR_RETURN(const Address address, CheckListenFlags(config_));
    WARPLINE_ASSIGN_OR_RETURN(const std::optional<Address> admin_address, CheckAdminFlag(config_));
    WARPLINE_RETURN_IF_ERROR(Load(open_hardware));
    regions_ = std::make_unique<Regions>(*backend_, config_.limits.max_shared_bytes);
    services_.reset(new Services{config_.limits, *backend_, config_.lanes, *engine_, *catalog_,
                                 *screens_, admitted_, *regions_, *metrics_, log_, RandomId()});
    WARPLINE_ASSIGN_OR_RETURN(listener_, Listener::Start(config_, address, *services_));
    OfferRegions(address);
    if (admin_address) WARPLINE_RETURN_IF_ERROR(StartAdmin(*admin_address));
    log_.Write(Log::Level::kInfo, "ready",
               {{"address", listener_->address()},
                {"version", WARPLINE_VERSION},
                {"backend", backend_->name()},
                {"device", backend_->devices().front().name},
                {"devices", std::ssize(backend_->devices())},
                {"max_connection_age_s", static_cast<int64_t>(config_.connection_age().count())}});
    std::printf("listening on %s\n", listener_->address().c_str());
    std::fflush(stdout);
    return absl::OkStatus();
  }

  // Returns whether the server can be destroyed without waiting.
  bool Stop() {
    // Supervisors may repeat SIGTERM, but a repeated Ctrl-C is someone who will not wait.
    sigset_t interrupt = StopSignals();
    sigdelset(&interrupt, SIGTERM);
    const std::jthread watcher = ExitOn(interrupt);
    listener_->ReportNotServing();
    if (!failed_) {
      log_.Write(Log::Level::kInfo, "draining");
      std::this_thread::sleep_for(config_.drain_delay);
    }
    const bool closed = listener_->Drain(failed_ ? kFatalGrace : config_.drain_timeout);
    const Clock::time_point start = Clock::now();
    while (!failed_ && engine_->stats().busy_lanes > 0 && Clock::now() - start < kLaunchGrace) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    return closed && !failed_ && engine_->stats().busy_lanes == 0;
  }

  bool failed() const { return failed_; }

 private:
  // Until the returned thread is destroyed, any of these blocked signals ends the process at once.
  std::jthread ExitOn(const sigset_t& signals) const {
    return std::jthread([this, signals](const std::stop_token& stop) {
      constexpr timespec kPoll = {.tv_sec = 0, .tv_nsec = 10'000'000};
      while (!stop.stop_requested()) {
        if (sigtimedwait(&signals, nullptr, &kPoll) < 0) continue;
        log_.Write(Log::Level::kInfo, "stopped");
        std::_Exit(failed_ ? 1 : 0);
      }
    });
  }

  // The part of starting that can take minutes. There is nothing to drain yet.
  absl::Status Load(const OpenHardware& open_hardware) {
    const std::jthread watcher = ExitOn(StopSignals());
    // A mistake in the last file should not wait for the first to load.
    std::map<std::string, HeadFiles> heads;
    for (const auto& [name, path] : config_.preload) {
      absl::StatusOr<HeadFiles> head = OpenPreload(path);
      WARPLINE_RETURN_IF_ERROR(Annotate("--preload " + name, head.status()));
      heads[name] = *std::move(head);
    }
    WARPLINE_ASSIGN_OR_RETURN(Hardware hardware, open_hardware(config_, log_));
    WARPLINE_RETURN_IF_ERROR(StartEngine(std::move(hardware)));
    for (const auto& [name, head] : heads) {
      log_.Write(Log::Level::kInfo, "preloading", {{"name", name}, {"file", head.matrix->spec()}});
      const absl::StatusOr<StoredWeights> stored = Preload(name, head, *store_, *engine_);
      WARPLINE_RETURN_IF_ERROR(Annotate("--preload " + name, stored.status()));
      log_.Write(Log::Level::kInfo, "preloaded", {{"name", name}, {"id", stored->weights->id}});
    }
    return absl::OkStatus();
  }

  absl::Status ReserveStore() {
    int64_t& bytes = config_.limits.max_weights_bytes;
    const int64_t lanes_bytes = backend_->memory().device_bytes / std::ssize(backend_->devices());
    WARPLINE_ASSIGN_OR_RETURN(const int64_t free, backend_->FreeBytes());
    WARPLINE_ASSIGN_OR_RETURN(bytes, StoreBytes(bytes, free));
    WARPLINE_ASSIGN_OR_RETURN(store_, OpenStore(*backend_, bytes));
    std::vector<Log::Field> sizes = {{"store_mib", bytes >> 20},
                                     {"lanes_mib", lanes_bytes >> 20},
                                     {"left_mib", (free - bytes) >> 20}};
    if (free == INT64_MAX) sizes.pop_back();  // The CPU has no fixed amount.
    log_.Write(Log::Level::kInfo, "memory of each device", sizes);
    return absl::OkStatus();
  }

  absl::Status StartEngine(Hardware hardware) {
    absl::StatusOr<Streams> streams = OpenStreams(hardware, config_.lanes);
    backend_ = std::move(hardware.backend);
    WARPLINE_RETURN_IF_ERROR(streams.status());
    WARPLINE_RETURN_IF_ERROR(ReserveStore());
    catalog_ = std::make_unique<Catalog>(*store_);
    metrics_ = std::make_unique<Metrics>(streams->size(), OperationLabels());
    const bool cpu = backend_->name() == "cpu";
    const EngineOptions options{
        .merge = !config_.no_merge,
        // A fraction of a second on one core, so that cancels and --lane-timeout mean something.
        .launch_work = cpu ? int64_t{1} << 33 : INT64_MAX,
        // About as long as moving a bulk job's bytes takes, on a GPU.
        .bulk_work = int64_t{1} << (cpu ? 31 : 36),
        // On the CPU, a polling lane would take a core from the kernels.
        .spin = std::chrono::milliseconds(cpu ? 0 : 1),
        .lane_timeout = std::chrono::duration_cast<Clock::duration>(config_.lane_timeout),
        .on_launch = [this](int device, int64_t rows) { metrics_->CountLaunch(device, rows); },
        .on_fatal =
            [this](const absl::Status& status) {
              log_.Write(Log::Level::kError, "fatal", {{"error", std::string(status.message())}});
              failed_ = true;
              kill(getpid(), SIGTERM);  // Wakes the main thread.
            }};
    engine_ = std::make_unique<Engine>(*std::move(streams), options);
    screens_ = std::make_unique<Screens>(!config_.no_screen, *backend_, *store_, *engine_);
    return absl::OkStatus();
  }

  // Not with TLS, since the socket for regions would let in callers that have no certificate.
  void OfferRegions(const Address& address) {
    absl::string_view path = address.host;
    if (!absl::ConsumePrefix(&path, "unix:") || !config_.tls.cert.empty()) return;
    auto started = RegionListener::Start(std::string(path), *services_);
    services_->offers_regions = started.ok();
    if (started.ok()) {
      region_listener_ = *std::move(started);
    } else {
      log_.Write(Log::Level::kWarning, "no shared memory",
                 {{"error", std::string(started.status().message())}});
    }
  }

  absl::Status StartAdmin(const Address& address) {
    using Page = AdminServer::Page;
    const auto probe = [](bool ok) { return Page{ok, ok ? "ok\n" : "not serving\n"}; };
    admin_ = AdminServer::Start(
        address.socket, {{"/healthz", [=, this] { return probe(!failed_); }},
                         {"/readyz", [=, this] { return probe(!failed_ && services_->ready); }},
                         {"/metrics", [this] {
                            return Page{true, metrics_->Render(Readings(), store_->IdsByName())};
                          }}});
    if (admin_ == nullptr) {
      return absl::UnavailableError(absl::StrCat("--admin-listen: cannot listen on ",
                                                 address.Text(), "; is it already in use?"));
    }
    std::printf("admin on %s\n", address.Text(admin_->port()).c_str());
    return absl::OkStatus();
  }

  std::vector<Reading> Readings() const {
    const EngineStats engine = engine_->stats();
    const MemoryUse memory = backend_->memory();
    const ScreenCounts screen = screens_->counts();
    return {
        {"warpline_queue_jobs", "Jobs waiting for a lane.", engine.queued_jobs},
        {"warpline_queue_bytes", "Input and output of waiting rows.", engine.queued_bytes},
        {"warpline_busy_lanes", "Lanes with a launch under way.", engine.busy_lanes},
        {"warpline_lanes", "Lanes on all devices.",
         config_.lanes * std::ssize(backend_->devices())},
        {"warpline_admitted_bytes", "Reserved by requests in progress.", admitted_.used()},
        {"warpline_admitted_limit_bytes", "--max-admitted-bytes.",
         config_.limits.max_admitted_bytes},
        {"warpline_weights_bytes", "In use in the store, on each device.", store_->used()},
        {"warpline_weights_limit_bytes", "--max-weights-bytes.", store_->capacity()},
        {"warpline_screen_bytes", "Free room in the store that screens use.", store_->spare()},
        {"warpline_screen_builds_total", "Screens built.", screen.builds},
        {"warpline_screen_rows_total", "Rows that went through a screen.", screen.rows},
        {"warpline_screen_fallback_rows_total", "Those that then took the dense path.",
         screen.fallen_back},
        {"warpline_screen_candidates_total", "Tokens scored exactly for the others.",
         screen.candidates},
        {"warpline_pinned_memory_bytes", "Pinned host memory of the lanes.", memory.pinned_bytes},
        {"warpline_device_memory_bytes", "Device memory of lanes and store.", memory.device_bytes},
        {"warpline_shared_regions", "Callers' regions of shared memory.", regions_->count()},
        {"warpline_shared_bytes", "What those regions count for.", regions_->bytes()},
        {"warpline_shared_limit_bytes", "--max-shared-bytes.", config_.limits.max_shared_bytes},
        {"warpline_connections", "Connections with calls open.", listener_->connections()},
        {"warpline_streams", "Open calls that carry tensors.", listener_->streams()},
    };
  }

  Config config_;  // Starting fills in what was left to "auto".
  const Log& log_;
  std::atomic<bool> failed_ = false;
  Budget admitted_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Regions> regions_;
  std::unique_ptr<WeightStore> store_;
  std::unique_ptr<Catalog> catalog_;
  std::unique_ptr<Metrics> metrics_;
  std::unique_ptr<Screens> screens_;  // Made after the engine, but its lanes use it to the end.
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Services> services_;
  std::unique_ptr<RegionListener> region_listener_;
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<AdminServer> admin_;
};

}  // namespace

int Serve(int argc, const char* const* argv, const OpenHardware& open_hardware,
          const ReportOnGpu& report_on_gpu) {
  const std::variant<Config, int> flags = ParseFlags(argc, argv);
  if (const int* code = std::get_if<int>(&flags)) return *code;
  const auto& config = std::get<Config>(flags);
  const Log log(config.log_level, config.log_format);
  if (config.gpu_report && report_on_gpu) {
    const absl::Status status = report_on_gpu(config);
    if (status.ok()) return 0;
    log.Write(Log::Level::kError, "report failed", {{"error", std::string(status.message())}});
    return 1;
  }

  TuneGrpcForProgram();
  std::signal(SIGPIPE, SIG_IGN);
  // The usual soft limit of 1,024 files is below --max-connections.
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  Server server(config, log);
  if (const absl::Status status = server.Start(open_hardware); !status.ok()) {
    ReportFailureToStart(std::string(status.message()), config, log);
    if (server.failed()) std::_Exit(1);
    return 1;
  }
  int signal = 0;
  sigwait(&signals, &signal);
  const bool idle = server.Stop();
  log.Write(Log::Level::kInfo, "stopped");
  // A lane that is stuck in the driver cannot be joined, and an idle client is not worth the wait.
  if (!idle) std::_Exit(server.failed() ? 1 : 0);
  return 0;
}

}  // namespace warpline::server
