// The ceiling for any gRPC service: messages of given sizes over open streams, and a handler that
// does nothing. No message passes from one thread to another.
//
//   wire_bare serve THREADS
//   wire_bare ADDRESS CONNECTIONS STREAMS MESSAGES REQUEST_BYTES REPLY_BYTES SECONDS
//
// A call is MESSAGES requests and their replies, shared out among the streams. Prints its median.

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "proto/grpc_setup.h"

namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kWarmUpCalls = 3;

bool Await(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  return queue.Next(&tag, &ok) && ok;
}

grpc::ByteBuffer Payload(size_t bytes) {
  const grpc::Slice slice(std::string(bytes, 'x'));
  return {&slice, 1};
}

// One stream at the server, which owns itself. The method's name is the size of its replies.
class Responder {
 public:
  Responder(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue)
      : service_(service), queue_(queue) {
    service.RequestCall(&context_, &stream_, &queue, &queue, this);
  }

  void Proceed(bool ok) {
    if (!ok) {
      delete this;
      return;
    }
    if (!reply_.Valid()) {
      new Responder(service_, queue_);
      reply_ = Payload(std::stoul(context_.method().substr(1)));
    }
    reading_ = !reading_;
    reading_ ? stream_.Read(&request_, this) : stream_.Write(reply_, this);
  }

 private:
  grpc::AsyncGenericService& service_;
  grpc::ServerCompletionQueue& queue_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  grpc::ByteBuffer request_;
  grpc::ByteBuffer reply_;
  bool reading_ = false;
};

void Serve(int thread_count) {
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.SetMaxReceiveMessageSize(-1);
  builder.RegisterAsyncGenericService(&service);
  const auto queue = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  new Responder(service, *queue);
  std::printf("listening on 127.0.0.1:%d\n", port);
  std::fflush(stdout);
  std::vector<std::jthread> threads(thread_count);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      void* tag = nullptr;
      for (bool ok = false; queue->Next(&tag, &ok);) static_cast<Responder*>(tag)->Proceed(ok);
    });
  }
}

struct Load {
  std::string address;
  int connections;
  int streams;
  int messages;
  size_t request_bytes;
  size_t reply_bytes;
  std::chrono::duration<double> duration;
};

void Check(bool ok) {
  if (ok) return;
  std::fputs("wire_bare: a stream failed\n", stderr);
  std::_Exit(1);
}

double MedianCallMicroseconds(const Load& load) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetMaxReceiveMessageSize(-1);
  std::vector<std::shared_ptr<grpc::Channel>> channels(load.connections);
  for (auto& channel : channels) {
    channel =
        grpc::CreateCustomChannel(load.address, grpc::InsecureChannelCredentials(), arguments);
  }
  // Distinct memory for each message, as a caller's tensor would be.
  std::vector<grpc::ByteBuffer> requests(load.messages);
  for (grpc::ByteBuffer& request : requests) request = Payload(load.request_bytes);

  std::vector<double> times;
  std::atomic<int> next = 0;
  Clock::time_point began = Clock::now();
  Clock::time_point last = began;
  bool over = false;
  std::barrier call_done(load.streams, [&]() noexcept {
    const Clock::time_point now = Clock::now();
    times.push_back(std::chrono::duration<double, std::micro>(now - last).count());
    if (times.size() == kWarmUpCalls) began = now;
    over = times.size() > kWarmUpCalls && now - began > load.duration;
    next = 0;
    last = now;
  });
  const auto drive = [&](int index) {
    grpc::CompletionQueue queue;
    grpc::ClientContext context;
    const auto stream = grpc::GenericStub(channels[index % load.connections])
                            .PrepareCall(&context, "/" + std::to_string(load.reply_bytes), &queue);
    stream->StartCall(&queue);
    Check(Await(queue));
    grpc::ByteBuffer reply;
    while (!over) {
      for (int message = next++; message < load.messages; message = next++) {
        stream->Read(&reply, &queue);
        stream->Write(requests[message], &queue);
        Check(Await(queue));
        Check(Await(queue) && reply.Length() == load.reply_bytes);
      }
      call_done.arrive_and_wait();
    }
    context.TryCancel();
  };
  {
    std::vector<std::jthread> threads(load.streams);
    for (int i = 0; i < load.streams; ++i) threads[i] = std::jthread(drive, i);
  }
  std::sort(times.begin() + kWarmUpCalls, times.end());
  return times[(kWarmUpCalls + times.size()) / 2];
}

}  // namespace

int main(int argc, char** argv) {
  warpline::TuneGrpcForProgram();
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 2 && words[0] == "serve") {
    Serve(std::stoi(words[1]));
  } else if (words.size() == 7) {
    std::printf("%.1f\n", MedianCallMicroseconds(
                              {words[0], std::stoi(words[1]), std::stoi(words[2]),
                               std::stoi(words[3]), std::stoul(words[4]), std::stoul(words[5]),
                               std::chrono::duration<double>(std::stod(words[6]))}));
  } else {
    std::fputs("usage: see the top of tests/bench/wire/bare.cc\n", stderr);
    return 2;
  }
}
