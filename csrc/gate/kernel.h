// The kernel that stands before each of PyTorch's operators, and offers its calls to a handler.
//
// It sits at BackendSelect, the last key before the device's. Autograd, autocast, modes and
// subclasses have all had their turn by then, so PyTorch's own gradient formulas stay, and the
// calls that they make come here too, on any thread. It is typed, since boxing costs more than
// declining.
#pragma once

#include <torch/library.h>

#include "native.h"
#include "settings.h"

namespace baracuda::gate {

// One overload of an operator. A kernel is never removed, which would crash a thread inside it.
struct Door {
  enum Devices { kCpu = 1, kCuda = 2 };

  std::string name;
  torch::CppFunction (*kernel)();
  bool sums = false, is_composite = false;

  DispatchKeySet installed_at;
  std::atomic<int> open_to{0};
  std::atomic<int64_t> calls[kReasonCount] = {};  // the first are those routed

  void count(Reason reason) { calls[reason].fetch_add(1, std::memory_order_relaxed); }
};

// A handler's own calls of PyTorch's operators are neither routed nor counted.
class InsideHandler {
 public:
  InsideHandler() { active = true; }
  ~InsideHandler() { active = false; }

  static inline thread_local bool active = false;
};

// The device of a call on ordinary tensors, or 0.
inline int device_of(DispatchKeySet keys) {
  keys = keys & kDeviceKeys;
  if (keys == DispatchKeySet(DispatchKey::CPU)) return Door::kCpu;
  return keys == DispatchKeySet(DispatchKey::CUDA) ? Door::kCuda : 0;
}

// Handlers allocate before they write, or can be repeated. So when memory runs out PyTorch may try,
// and raise the error that programs catch. Any other error of ours surfaces.
template <auto handler, class... Args>
auto attempt(Door& door, const Args&... args) {
  const InsideHandler inside;
  decltype(handler(args...)) outcome = kOutOfMemory;
  try {
    outcome = handler(args...);
  } catch (const OutOfMemoryMidway&) {
    throw;
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error)) throw;
    // PyTorch's sum might fit, but would not repeat.
    TORCH_CHECK_WITH(OutOfMemoryError, !(door.sums && deterministic), error.what());
  }
  if (outcome.reason != kUncounted) door.count(outcome.reason);
  return outcome;
}

template <class Op, auto handler, class Signature = typename Op::schema>
struct Kernel;

template <class Op, auto handler, class Result, class... Args>
struct Kernel<Op, handler, Result(Args...)> {
  static inline Door* door;

  static Result call(DispatchKeySet keys, Args... args) {
    std::optional<BorrowedFlag> flag;
    if (const int open_to = door->open_to; open_to && !InsideHandler::active) {
      if (const int device = device_of(keys); device & open_to) {
        const Unobserved unobserved;
        auto outcome = attempt<handler>(*door, args...);
        if (!outcome.reason) {
          // An operator that writes returns its one mutable argument.
          if constexpr (std::is_reference_v<Result>) {
            return std::get<Result>(std::tie(args...));
          } else {
            return std::move(outcome.result);
          }
        }
        if (outcome.reason == kNoKernels && door->sums && deterministic) flag.emplace();
      } else if (!device && !keys.has_backend(c10::BackendComponent::MetaBit)) {
        door->count(kOtherTensors);  // Meta tensors are a trace, and no call.
      }
    }
    return Op::redispatch(keys & kAfterGate, std::forward<Args>(args)...);
  }
};

// Whether no mode, tracer, transform or subclass would see the calls that a composite makes.
template <class... Args>
bool is_plain_eager_call(const Args&... args) {
  constexpr DispatchKeySet kOfThread({DispatchKey::BackendSelect, DispatchKey::ADInplaceOrView});
  constexpr DispatchKeySet kOfTensor(
      {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::AutogradFunctionality,
       DispatchKey::ADInplaceOrView, DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA});
  const auto is_plain = [&]<class Arg>(const Arg& arg) {
    if constexpr (std::is_same_v<Arg, Tensor>) return kOfTensor.isSupersetOf(arg.key_set());
    return true;
  };
  return kOfThread.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_) &&
         (is_plain(args) && ...);
}

// For an operator that is only a composite of others. This one sits at the autograd keys.
template <class Op, auto handler, typename Op::schema* composite,
          class Signature = typename Op::schema>
struct CompositeKernel;

template <class Op, auto handler, typename Op::schema* composite, class... Args>
struct CompositeKernel<Op, handler, composite, Tensor(Args...)> {
  static inline Door* door;

  static Tensor call(DispatchKeySet keys, Args... args) {
    if ((door->open_to & device_of(keys)) && !InsideHandler::active &&
        is_plain_eager_call(args...)) {
      Outcome<Tensor> outcome = attempt<handler>(*door, args...);
      if (!outcome.reason) return std::move(outcome.result);
    }
    return composite(std::forward<Args>(args)...);
  }
};

}  // namespace baracuda::gate
