#include "recorder/writer_thread.h"

#include <pthread.h>

#include <csignal>

#include "core/errors.h"
#include "core/float_mode.h"

namespace steptape {
namespace {

// A thread started in this scope inherits a full signal mask, so the host's handlers never run on it.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &saved_, nullptr); }

 private:
  sigset_t saved_{};
};

}  // namespace

WriterThread::WriterThread(std::unique_ptr<TraceWriter> writer, const RecorderOptions& options, FaultLog& faults)
    : writer_(std::move(writer)), faults_(faults), queue_(options.queue_bytes, options.max_stall) {
  const SignalsBlocked blocked;
  thread_ = std::thread(&WriterThread::Run, this);
}

void WriterThread::Stop() {
  std::call_once(stopped_, [this] {
    queue_.Close();
    thread_.join();
  });
}

void WriterThread::Run() {
  pthread_setname_np(pthread_self(), "steptape-writer");
  const DefaultFloatMode float_mode;
  queue_.Drain([this](Job& job) { Attempt([&] { return writer_->Write(job); }); });
  Attempt([this] { return writer_->Close(); });
}

void WriterThread::Attempt(const std::function<Status()>& write) {
  if (failed()) return;
  Status status;
  try {
    status = write();
  } catch (const std::exception& exception) {
    status = Error{ErrorCode::kIo, exception.what()};
  }
  if (status.ok()) return;
  faults_.Report("write",
                 MakeError(status.error().code, "{}. Recording has stopped; the steps written so far can be read",
                           status.error().message));
  failed_ = true;
}

}  // namespace steptape
