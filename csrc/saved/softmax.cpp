#include "softmax.h"

#include <ATen/ops/_log_softmax_backward_data_ops.h>
#include <ATen/ops/_log_softmax_ops.h>
#include <ATen/ops/_softmax_backward_data_ops.h>
#include <ATen/ops/_softmax_ops.h>
#include <ATen/ops/arange.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include "../torch_assumptions.h"
#include "cheap_ops.h"
#include "contents.h"
#include "lock.h"

namespace safe_ops::saved::softmax {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
namespace ops = at::_ops;

constexpr size_t kFewestBytes = 64 << 10;
thread_local const void* marked_node = nullptr;

bool is_large(const at::Tensor& t) {
  return is_ordinary(t) && t.is_floating_point() && t.nbytes() >= kFewestBytes;
}

DispatchKeySet below(DispatchKeySet keys) {
  return keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
}

// run(sample, dim, out) is the op, with a new result if out is undefined.
template <class Run>
bool works_in_place(const at::Tensor& like, int64_t dim, Run run) {
  thread_local std::map<std::tuple<c10::DeviceType, at::ScalarType, int64_t>, int>
      agreed;
  dim = c10::maybe_wrap_dim(dim, like.dim()) + 1 == like.dim() ? 2 : 1;
  int& count = agreed[{like.device().type(), like.scalar_type(), dim}];
  if (count < 0 || count >= kAgreements) return count > 0;
  const Unobserved unobserved;
  at::Tensor sample = at::arange(3 * 37 * 41, like.options().dtype(at::kFloat)).sin();
  sample = sample.to(like.scalar_type()).view({3, 37, 41});
  return agrees(count, run(sample, dim, {}), [&] { return run(sample, dim, sample); });
}

template <class Op, class OpWithOut>
at::Tensor forward(DispatchKeySet keys, const at::Tensor& x, int64_t dim, bool widens) {
  if (!contents::is_in_block() || widens || !is_large(x) || x.is_inference())
    return Op::redispatch(below(keys), x, dim, widens);
  const auto run = [](const at::Tensor& t, int64_t along,
                      at::Tensor out) -> at::Tensor {
    return out.defined() ? OpWithOut::call(t, along, false, out)
                         : Op::call(t, along, false);
  };
  at::Tensor out;
  if (!x.is_contiguous() && works_in_place(x, dim, run)) {
    const Unobserved unobserved;  // The copy must get no recipe.
    out = x.contiguous();
    OpWithOut::redispatch(below(keys), out, dim, false, out);
  } else {
    out = Op::redispatch(below(keys), x, dim, false);
  }
  // A teacher's has no node to show that it was made here, and kl_div may hold it.
  const Lock lock;
  if (const auto made = contents::of(out)) made->is_foreign = made->is_exposed = false;
  return out;
}

template <class Op, class OpWithOut>
at::Tensor backward(DispatchKeySet keys, const at::Tensor& grad,
                    const at::Tensor& output, int64_t dim, at::ScalarType type) {
  const auto run = [type](const at::Tensor& t, int64_t along,
                          at::Tensor out) -> at::Tensor {
    const at::Tensor other = t.cos();
    return out.defined() ? OpWithOut::call(t, other, along, type, out)
                         : Op::call(t, other, along, type);
  };
  const void* const node = std::exchange(marked_node, nullptr);
  if (!node || node != torch::autograd::get_current_node().get() ||
      c10::GradMode::is_enabled() || !is_large(grad) || !is_ordinary(output) ||
      grad.scalar_type() != type || (grad.is_contiguous() && !is_stealable(grad)) ||
      !works_in_place(grad, dim, run))
    return Op::redispatch(below(keys), grad, output, dim, type);
  // The result has no history, and a new tensor's strides.
  at::Tensor out = grad.contiguous();
  Region whole = Region::of(out);
  whole.strides = c10::contiguous_strides(out.sizes());
  out = whole.view(out.storage());
  return OpWithOut::redispatch(below(keys), out, output, dim, type, out);
}

}  // namespace

void install() {
  // Never destroyed, since the dispatcher may be gone first at exit.
  [[maybe_unused]] static const auto* library = [] {
    auto* made = new torch::Library(torch::Library::IMPL, "aten",
                                    DispatchKey::BackendSelect, __FILE__, __LINE__);
    made->impl("_softmax", &forward<ops::_softmax, ops::_softmax_out>);
    made->impl("_log_softmax", &forward<ops::_log_softmax, ops::_log_softmax_out>);
    made->impl("_softmax_backward_data",
               &backward<ops::_softmax_backward_data, ops::_softmax_backward_data_out>);
    made->impl("_log_softmax_backward_data",
               &backward<ops::_log_softmax_backward_data,
                         ops::_log_softmax_backward_data_out>);
    return made;
  }();
}

void note_unpacked(const at::Tensor& t) {
  if (!is_large(t)) return;
  const auto node = torch::autograd::get_current_node();
  marked_node = node && is_softmax(*node.get()) ? node.get() : nullptr;
}

}  // namespace safe_ops::saved::softmax
