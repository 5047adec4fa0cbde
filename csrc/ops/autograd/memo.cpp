#include "ops/autograd/memo.h"

#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "ops/autograd/memo_control.h"

namespace torchfp8::ops {
namespace {

bool is_trackable(const Tensor& x) {
  constexpr c10::DispatchKeySet kWrapped(
      {c10::DispatchKey::Python, c10::DispatchKey::Functionalize});
  return !x.key_set().has_any(kWrapped) && x.has_storage() && !x.is_meta() && !x.is_inference();
}

// A tensor as it was at one moment.
class Snapshot {
 public:
  explicit Snapshot(const Tensor& x)
      : root_(root_of(x).getIntrusivePtr()),
        storage_(x.storage().getWeakStorageImpl()),
        sizes_(x.sizes()),
        strides_(x.strides()),
        offset_(x.storage_offset()),
        version_(x._version()),
        dtype_(x.scalar_type()),
        stream_(stream_of(x)) {}

  // A weak pointer keeps its address from being given to another tensor.
  bool shows(const Tensor& x) const {
    return is_trackable(x) && root_._unsafe_get_target() == root_of(x).unsafeGetTensorImpl() &&
           storage_._unsafe_get_target() == x.storage().unsafeGetStorageImpl() &&
           version_ == x._version() && offset_ == x.storage_offset() && x.sizes() == sizes_ &&
           x.strides() == strides_ && dtype_ == x.scalar_type() && stream_ == stream_of(x);
  }

  // For a tensor in the same storage.
  bool is_replaced_by(const Tensor& x) const { return offset_ == x.storage_offset(); }

 private:
  // Views share their base's version, so two equal views of it are as good as one tensor.
  static const at::TensorBase& root_of(const Tensor& x) { return x.is_view() ? x._base() : x; }

  static c10::Stream stream_of(const Tensor& x) {
    return c10::impl::VirtualGuardImpl(x.device().type()).getStream(x.device());
  }

  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> root_;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  c10::DimVector sizes_;
  c10::DimVector strides_;
  int64_t offset_;
  int64_t version_;
  at::ScalarType dtype_;
  c10::Stream stream_;
};

struct KnownAmaxes {
  Snapshot of;
  Amaxes amaxes;
};

struct KnownCasts {
  Snapshot of;
  CastRequest request;
  Casts casts;

  bool answers(const Tensor& x, const Wanted& wanted, std::optional<bool> delayed) const {
    return request.delayed == delayed.value_or(request.delayed) && request.wanted.covers(wanted) &&
           of.shows(x);
  }
};

struct Scope {
  uintptr_t owner;
  bool remembers;
  std::optional<KnownAmaxes> amaxes;
  std::optional<KnownCasts> casts;
};

std::vector<Scope>& scopes() {
  thread_local std::vector<Scope> open;
  return open;
}

std::array<std::optional<KnownAmaxes>, 2>& gradient_amaxes() {
  thread_local std::array<std::optional<KnownAmaxes>, 2> latest;
  return latest;
}

// Shared by all threads, since backward runs on one of its own.
struct WeightCasts {
  struct Entry {
    int keepers = 0;
    std::vector<KnownCasts> views;  // Several projections can slice one parameter.
  };

  Entry* find(const Tensor& weight) {
    const auto found =
        by_storage.find(reinterpret_cast<uintptr_t>(weight.storage().unsafeGetStorageImpl()));
    return found == by_storage.end() ? nullptr : &found->second;
  }

  std::atomic<bool> in_use = false;
  std::mutex mutex;
  std::unordered_map<uintptr_t, Entry> by_storage;
};

WeightCasts& weight_casts() {
  static WeightCasts casts;
  return casts;
}

}  // namespace

void open_scope(uintptr_t owner, bool remembers) {
  close_scope(owner);  // An interrupt may have left it open.
  if (!remembers) {
    for (Scope& outer : scopes()) {
      outer.amaxes.reset();
      outer.casts.reset();
    }
  }
  scopes().push_back({.owner = owner, .remembers = remembers});
}

void close_scope(uintptr_t owner) {
  std::vector<Scope>& open = scopes();
  const auto closing = std::ranges::find(open, owner, &Scope::owner);
  // A module that ends in a norm feeds a layer outside it.
  if (closing != open.end() && closing != open.begin() && closing->amaxes &&
      std::prev(closing)->remembers) {
    std::prev(closing)->amaxes = std::move(closing->amaxes);
  }
  open.erase(closing, open.end());
}

bool can_remember(const Tensor& activation) {
  return !scopes().empty() && scopes().back().remembers && is_trackable(activation) &&
         !c10::InferenceMode::is_enabled();
}

void remember_amaxes(const Tensor& activation, const Amaxes& amaxes) {
  if (can_remember(activation)) {
    scopes().back().amaxes = {.of = Snapshot(activation), .amaxes = amaxes};
  }
}

Amaxes recall_amaxes(const Tensor& activation) {
  for (const Scope& scope : scopes()) {
    if (scope.amaxes && scope.amaxes->of.shows(activation)) {
      return scope.amaxes->amaxes;
    }
  }
  return {};
}

void remember_casts(const Tensor& activation, const CastRequest& request, const Casts& casts) {
  if (can_remember(activation)) {
    scopes().back().casts = {.of = Snapshot(activation), .request = request, .casts = casts};
  }
}

std::optional<Casts> recall_casts(const Tensor& activation, const CastRequest& request) {
  if (scopes().empty()) {
    return std::nullopt;
  }
  std::optional<KnownCasts>& known = scopes().back().casts;
  if (known && known->answers(activation, request.wanted, request.delayed)) {
    return known->casts;
  }
  known.reset();  // Its memory serves the cast that replaces it.
  return std::nullopt;
}

void remember_gradient_amaxes(const Tensor& gradient, const Amaxes& amaxes) {
  if (is_trackable(gradient)) {
    auto& [older, newer] = gradient_amaxes();
    older = std::exchange(newer, KnownAmaxes{.of = Snapshot(gradient), .amaxes = amaxes});
  }
}

Amaxes take_gradient_amaxes(const Tensor& gradient) {
  for (std::optional<KnownAmaxes>& known : gradient_amaxes()) {
    if (known && known->of.shows(gradient)) {
      Amaxes amaxes = std::move(known->amaxes);
      known.reset();
      return amaxes;
    }
  }
  return {};
}

void keep_weight_casts(const std::vector<uintptr_t>& storages) {
  WeightCasts& all = weight_casts();
  const std::scoped_lock lock(all.mutex);
  for (const uintptr_t storage : storages) {
    ++all.by_storage[storage].keepers;
  }
  all.in_use = !all.by_storage.empty();
}

void release_weight_casts(const std::vector<uintptr_t>& storages) {
  WeightCasts& all = weight_casts();
  const std::scoped_lock lock(all.mutex);
  for (const uintptr_t storage : storages) {
    if (--all.by_storage[storage].keepers <= 0) {
      all.by_storage.erase(storage);
    }
  }
  all.in_use = !all.by_storage.empty();
}

void drop_weight_casts() {
  WeightCasts& all = weight_casts();
  const std::scoped_lock lock(all.mutex);
  for (auto& [storage, entry] : all.by_storage) {
    entry.views.clear();
  }
}

bool keeps_casts_of(const Tensor& weight) {
  WeightCasts& all = weight_casts();
  if (!all.in_use || !is_trackable(weight)) {
    return false;
  }
  const std::scoped_lock lock(all.mutex);
  return all.find(weight) != nullptr;
}

void remember_weight_casts(const Tensor& weight, const CastRequest& request, const Casts& casts) {
  WeightCasts& all = weight_casts();
  const std::scoped_lock lock(all.mutex);
  if (WeightCasts::Entry* entry = all.find(weight)) {
    std::erase_if(entry->views,
                  [&](const KnownCasts& known) { return known.of.is_replaced_by(weight); });
    entry->views.push_back({.of = Snapshot(weight), .request = request, .casts = casts});
  }
}

std::optional<Casts> recall_weight_casts(const Tensor& weight, const Wanted& wanted,
                                         std::optional<bool> delayed) {
  WeightCasts& all = weight_casts();
  if (!all.in_use || !is_trackable(weight)) {
    return std::nullopt;
  }
  const std::scoped_lock lock(all.mutex);
  if (const WeightCasts::Entry* entry = all.find(weight)) {
    for (const KnownCasts& known : entry->views) {
      if (known.answers(weight, wanted, delayed)) {
        return known.casts;
      }
    }
  }
  return std::nullopt;
}

}  // namespace torchfp8::ops
