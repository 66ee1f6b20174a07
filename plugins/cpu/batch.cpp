#include "cpu/batch.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace prae::cpu {
namespace {

// Exclusive use of pooled scratch buffers. It is lock-free, so a fork cannot leave a lock held.
class ScratchLease {
 public:
  ScratchLease() {
    for (auto& slot : pool_) {
      if (slot.load(std::memory_order_relaxed)) buffers_.reset(slot.exchange(nullptr));
      if (buffers_) return;
    }
    buffers_ = std::make_unique<ScratchBuffers>();
  }

  ~ScratchLease() {
    for (auto& slot : pool_) {
      ScratchBuffers* empty = nullptr;
      if (slot.compare_exchange_strong(empty, buffers_.get())) {
        static_cast<void>(buffers_.release());
        return;
      }
    }
  }

  ScratchBuffers& operator*() const { return *buffers_; }

 private:
  static inline std::atomic<ScratchBuffers*> pool_[64];
  std::unique_ptr<ScratchBuffers> buffers_;
};

}  // namespace

void for_each_image(int batch, int threads, const std::function<void(int, ScratchBuffers&)>& work) {
  std::atomic<int> next{0};
  const auto process_images = [&] {
    const ScratchLease lease;
    for (int image; (image = next++) < batch;) work(image, *lease);
  };
  std::vector<std::future<void>> workers;
  for (int n = 1; n < std::min(threads, batch); ++n) {
    workers.push_back(std::async(std::launch::async, process_images));
  }
  process_images();
  for (auto& worker : workers) worker.get();
}

}  // namespace prae::cpu
