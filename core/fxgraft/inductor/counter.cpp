// Counts the bytes of CPU tensors, as CUDA's allocator counts its own. See meters.py.
// Every block still comes from the allocator that torch had, so the profiler sees it too.
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>
#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

namespace {

struct Counter final : c10::Allocator {
  c10::Allocator* inner = c10::GetCPUAllocator();
  c10::DeleterFnPtr inner_free = inner->raw_deleter();
  std::mutex mutex;
  std::unordered_map<void*, int64_t> sizes;
  int64_t level = 0, peak = 0;

  c10::DataPtr allocate(size_t bytes) override;
  c10::DeleterFnPtr raw_deleter() const override;
  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner->copy_data(to, from, bytes);
  }
  void note(void* block, int64_t bytes) {
    std::lock_guard<std::mutex> lock(mutex);
    if (block && sizes.emplace(block, bytes).second) peak = std::max(peak, level += bytes);
  }
};

Counter* counter = nullptr;  // never destroyed, since tensors are freed until the process ends

void release(void* block) {
  {
    std::lock_guard<std::mutex> lock(counter->mutex);
    if (auto found = counter->sizes.extract(block)) counter->level -= found.mapped();
  }
  counter->inner_free(block);
}

c10::DataPtr Counter::allocate(size_t bytes) {
  void* block = inner->raw_allocate(bytes);
  note(block, bytes);
  return {block, block, &release, c10::Device(c10::DeviceType::CPU)};
}

c10::DeleterFnPtr Counter::raw_deleter() const { return &release; }

void lock() { counter->mutex.lock(); }
void unlock() { counter->mutex.unlock(); }

}  // namespace

#define EXPORTED extern "C" __attribute__((visibility("default")))

// False if the program has an allocator of its own that cannot be wrapped or replaced.
EXPORTED bool install() {
  if (!counter) {
    counter = new Counter();
    pthread_atfork(lock, unlock, unlock);  // a data loader forks while other threads allocate
    if (counter->inner_free) c10::SetCPUAllocator(counter);
  }
  return c10::GetCPUAllocator() == counter;
}

// The present level, and the peak since the last call.
EXPORTED void lap(int64_t* results) {
  std::lock_guard<std::mutex> lock(counter->mutex);
  results[0] = counter->level;
  results[1] = std::exchange(counter->peak, counter->level);
}

// Counts a storage that is older than the counter. False if its memory is not torch's own.
EXPORTED bool adopt(c10::StorageImpl* storage) {
  if (storage->allocator() == counter->inner) storage->set_allocator(counter);
  c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
  if (data.compare_exchange_deleter(counter->inner_free, &release)) {
    counter->note(data.get_context(), storage->nbytes());
  }
  return data.get_deleter() == &release;
}
