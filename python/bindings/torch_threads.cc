#include "python/bindings/torch_threads.h"

#include <dlfcn.h>

#include <exception>
#include <mutex>

namespace steptape::python {
namespace {

// Found at run time, because linking an OpenMP runtime of our own would start a second pool.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* context, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*thread_count)();
};

struct Region {
  const OpenMp& omp;
  size_t count;
  const std::function<void(size_t)>& task;
  std::once_flag failed = {};
  std::exception_ptr failure = {};
};

// Each thread takes one contiguous share, as PyTorch's own kernels do.
void RunShare(void* context) {
  auto& region = *static_cast<Region*>(context);
  const size_t thread = region.omp.thread_number(), threads = region.omp.thread_count();
  try {
    for (size_t i = region.count * thread / threads; i < region.count * (thread + 1) / threads; ++i) region.task(i);
  } catch (...) {
    std::call_once(region.failed, [&] { region.failure = std::current_exception(); });
  }
}

template <typename Function>
bool Find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

}  // namespace

ParallelFor TorchThreads() {
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  OpenMp omp{};
  if (torch == nullptr || !Find(torch, "GOMP_parallel", omp.parallel) ||
      !Find(torch, "omp_get_thread_num", omp.thread_number) || !Find(torch, "omp_get_num_threads", omp.thread_count)) {
    return {};
  }
  return [omp](size_t count, const std::function<void(size_t)>& task) {
    Region region = {omp, count, task};
    omp.parallel(RunShare, &region, /*threads=*/0, /*flags=*/0);  // As many as torch.set_num_threads allows.
    if (region.failure) std::rethrow_exception(region.failure);
  };
}

}  // namespace steptape::python
