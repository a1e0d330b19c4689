// A fused norm's kernels on tensors, as primitives.h declares them.
#include <ATen/OpMathType.h>

#include "device.h"
#include "layout.h"

namespace safe_ops {
namespace {

Norm planned(const Device& device, const NormCall& call, const at::Tensor& x) {
  const auto [rows, channels, inner] = call.shape;
  const DType type = device.check_values("input", x, call.shape);
  TORCH_CHECK(x.numel() > 0, "safe_ops: a norm needs at least one element");
  TORCH_CHECK(least(call.samples, call.group) > 0 && rows % call.samples == 0 &&
                  channels % call.group == 0,
              "safe_ops: a norm's samples or groups do not divide its input");
  TORCH_CHECK(traits_of(call.act.formula).follows_norm, "safe_ops: no norm runs ",
              traits_of(call.act.formula).name);
  Norm n{call.act,
         type,
         call.source,
         false,
         call.samples,
         rows / call.samples,
         channels,
         inner,
         call.group,
         1,
         0,
         call.momentum,
         call.eps};
  device->plan_norm(n);
  return n;
}

void run_checked(const NormCall& call, const NormTensors& t, bool is_backward) {
  const Device device(t.x);
  Norm n = planned(device, call, t.x);
  TORCH_CHECK(is_backward ? t.other.defined() : t.out.defined(),
              "safe_ops: a norm lacks its output or its gradient");
  const at::ScalarType type = t.x.scalar_type(), wide = at::toOpMathType(type);
  device.check("statistics", t.statistics, wide, n.samples * kStatistics * n.channels);
  for (const at::Tensor* values : {&t.other, &t.out, &t.gated})
    if (values->defined()) device.check("an operand", *values, type, n.count());
  if (t.addend.defined())
    device.check("addend", t.addend, wide, n.samples * n.channels);
  if (t.mask.defined())
    device.check("mask", t.mask, at::kByte, most(n.mask_bytes(), t.mask.numel()));
  const auto parameters = {&t.weight, &t.bias,        &t.mean,
                           &t.var,    &t.grad_weight, &t.grad_bias};
  for (const at::Tensor* p : parameters)
    n.has_narrow_parameters |= p->defined() && p->scalar_type() != wide;
  for (const at::Tensor* p : parameters)
    if (p->defined())
      device.check("a parameter", *p, n.has_narrow_parameters ? type : wide,
                   n.channels);

  const at::Tensor scratch = allocate({n.scratch_size()}, {1}, t.x, at::kDouble);
  n.scratch = scratch.mutable_data_ptr<double>();
  // The writable pointers are taken first. Taking one can move a copy-on-write storage.
  const auto each_pointer = [&](const auto& take) {
    take(n.out, t.out, true), take(n.gated, t.gated, true);
    take(n.grad_weight, t.grad_weight, true), take(n.grad_bias, t.grad_bias, true);
    take(n.mean, t.mean, n.trains()), take(n.var, t.var, n.trains());
    take(n.statistics, t.statistics, !is_backward && n.source != Source::kSaved);
    take(n.mask, t.mask, !is_backward);
    take(n.x, t.x, false), take(n.other, t.other, false);
    take(n.weight, t.weight, false), take(n.bias, t.bias, false);
    take(n.addend, t.addend, false);
  };
  for (const bool writable : {true, false}) {
    each_pointer([&]<class P>(P*& field, const at::Tensor& tensor, bool is_written) {
      if (!tensor.defined() || is_written != writable) return;
      field = static_cast<P*>(writable ? tensor.mutable_data_ptr()
                                       : const_cast<void*>(tensor.const_data_ptr()));
    });
  }
  is_backward ? device->norm_backward(n) : device->norm(n);
}

}  // namespace

int64_t NormCall::mask_bytes(const at::Tensor& x) const {
  return planned(Device(x), *this, x).mask_bytes();
}

void norm(const NormCall& call, const NormTensors& tensors) {
  run_checked(call, tensors, false);
}

void norm_backward(const NormCall& call, const NormTensors& tensors) {
  run_checked(call, tensors, true);
}

}  // namespace safe_ops
