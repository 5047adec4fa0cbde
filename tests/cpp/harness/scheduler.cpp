#include "harness/scheduler.h"

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <numeric>
#include <random>
#include <span>
#include <string_view>
#include <vector>

namespace torchfp8::harness {
namespace {

namespace context = boost::context;

constexpr int kWarp = 32;
constexpr int kMostThreads = 1024;
constexpr size_t kMostSharedBytes = size_t{48} << 10U;
constexpr std::array kSharedLimits{size_t{99} << 10U, size_t{227} << 10U};
constexpr size_t kStackBytes = size_t{256} << 10U;  // Room for a sanitizer to write its report.
constexpr std::byte kUnwritten{0x7f};

enum class Stop : uint8_t { kShuffle, kBarrier, kExit };

struct Thread {
  context::fiber fiber;
  context::fiber scheduler;
  Stop stop = Stop::kExit;
  std::source_location where;
  int distance = 0;
  uint32_t sent = 0;
  uint32_t received = 0;
  uint32_t largest_sent = 0;
};

struct Machine {
  std::array<Thread, kMostThreads> threads;
  const std::function<void()>* kernel = nullptr;
  std::vector<std::byte> shared;
  size_t gpu = 0;  // In kSharedLimits.
  std::minstd_rand random;
};

// Fibers are reused and never destroyed: Boost ends one by throwing on its stack, which ASan
// cannot follow.
Machine& machine() {
  static auto* const instance = new Machine;
  return *instance;
}

[[noreturn]] void fail(std::string_view fault, const std::source_location& where = {}) {
  std::cerr << "harness: " << fault << " (block " << blockIdx.x << ", " << where.file_name() << ":"
            << where.line() << ")\n";
  std::_Exit(1);
}

Thread& running() { return machine().threads[threadIdx.x]; }

void pause(Stop stop, const std::source_location& where) {
  Thread& thread = running();
  thread.stop = stop;
  thread.where = where;
  thread.scheduler = std::move(thread.scheduler).resume();
}

context::fiber run_kernels(context::fiber&& scheduler) {
  running().scheduler = std::move(scheduler);
  while (machine().kernel != nullptr) {
    (*machine().kernel)();
    pause(Stop::kExit, {});
  }
  return std::move(running().scheduler);
}

void resume(unsigned index) {
  threadIdx.x = index;
  context::fiber& fiber = running().fiber;
  if (!fiber) {
    fiber = {std::allocator_arg, context::protected_fixedsize_stack(kStackBytes), run_kernels};
  }
  fiber = std::move(fiber).resume();
}

std::vector<unsigned> shuffled(int64_t count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0U);
  std::ranges::shuffle(order, machine().random);
  return order;
}

Stop common_stop(std::span<const Thread> threads) {
  const Thread& first = threads.front();
  for (const Thread& other : threads) {
    if (other.stop != first.stop || other.where.line() != first.where.line()) {
      const Thread& waiting = other.stop < first.stop ? other : first;
      fail(waiting.stop == Stop::kShuffle ? "divergent shuffle" : "divergent barrier",
           waiting.where);
    }
  }
  return first.stop;
}

// Until the warp reaches a barrier or exits.
void run_warp(unsigned first) {
  const auto lanes = std::span(machine().threads).subspan(first, kWarp);
  const std::vector<unsigned> order = shuffled(kWarp);
  while (true) {
    for (const unsigned lane : order) {
      resume(first + lane);
    }
    if (common_stop(lanes) != Stop::kShuffle) {
      return;
    }
    const uint32_t largest = std::ranges::max_element(lanes, {}, &Thread::sent)->sent;
    for (int lane = 0; lane < kWarp; ++lane) {
      lanes[lane].largest_sent = largest;
      lanes[lane].received = lanes[lane ^ lanes[lane].distance].sent;
    }
  }
}

void run_block(int threads, size_t dynamic_bytes) {
  machine().shared = std::vector(dynamic_bytes, kUnwritten);
  do {
    for (const unsigned warp : shuffled(threads / kWarp)) {
      run_warp(warp * kWarp);
    }
  } while (common_stop(std::span(machine().threads).first(threads)) == Stop::kBarrier);
}

}  // namespace

size_t shared_limit() {
  machine().gpu = (machine().gpu + 1) % kSharedLimits.size();
  return kSharedLimits[machine().gpu];
}

void run_grid(int64_t blocks, int threads, size_t dynamic_bytes,
              const std::function<void()>& kernel) {
  if (blocks < 1 || blocks > std::numeric_limits<int32_t>::max() || threads < kWarp ||
      threads > kMostThreads || threads % kWarp != 0) {
    fail("invalid launch: a grid needs at least one block, of 1 to 32 whole warps");
  }
  if (dynamic_bytes > kSharedLimits[machine().gpu]) {
    fail("invalid launch: more shared memory than shared_limit() gave");
  }
  ++traffic.launches;
  machine().kernel = &kernel;
  gridDim.x = static_cast<unsigned>(blocks);
  blockDim.x = threads;
  for (const unsigned block : shuffled(blocks)) {
    blockIdx.x = block;
    run_block(threads, dynamic_bytes);
  }
  machine().kernel = nullptr;
}

void* shared_memory(size_t bytes) {
  std::vector<std::byte>& shared = machine().shared;
  if (shared.empty()) {
    shared.assign(bytes, kUnwritten);
  }
  if (shared.size() != bytes || bytes > kMostSharedBytes) {
    fail("a kernel may have one shared declaration, of at most 48 KiB");
  }
  return shared.data();
}

void* dynamic_shared_memory() { return machine().shared.data(); }

void wait_for_block(const std::source_location& where) { pause(Stop::kBarrier, where); }

uint32_t exchange_in_warp(unsigned lanes, uint32_t value, int distance,
                          const std::source_location& where) {
  if (lanes != std::numeric_limits<unsigned>::max() || distance < 0 || distance >= kWarp) {
    fail("only shuffles across one whole warp are modelled", where);
  }
  Thread& thread = running();
  thread.sent = value;
  thread.distance = distance;
  pause(Stop::kShuffle, where);
  return thread.received;
}

uint32_t max_in_warp(uint32_t value, const std::source_location& where) {
  exchange_in_warp(std::numeric_limits<unsigned>::max(), value, 0, where);
  return running().largest_sent;
}

}  // namespace torchfp8::harness
