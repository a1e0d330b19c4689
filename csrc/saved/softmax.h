// Lets softmax and log_softmax write over a tensor that nothing else can see.
//
// Note [Softmax in place]
//
// Stock's backward holds three tensors of the output's size: the output, its gradient
// and the result. Inside recompute() it holds two, whatever loss comes after it.
//
// 1. Stock's node runs, with stock's checks. Only the kernel that it calls is ours.
// 2. That calls stock's own kernel, on the same shapes, with the gradient as `out`.
//    A line is summed before any of it is written, so the bits are stock's. A sample
//    shows that on the first calls of each kind.
// 3. The gradient is overwritten only if autograd's engine would add to it in place.
//    One that a hook, another node or the user holds is not. Nor is one on a GPU, which
//    another stream may be reading. One that is not contiguous is copied, as in stock,
//    and the copy is overwritten.
// 4. Likewise, the forward overwrites its copy of an input that is not contiguous.
//
// For example, in `logits[:, :-1].log_softmax(-1).gather(...)` the forward holds the
// logits and the output. Backward holds the output and the zeros of gather's backward.
#pragma once

#include <ATen/core/Tensor.h>

namespace safe_ops::saved::softmax {

void install();
// The running node was made inside recompute(), and has asked for this tensor.
void note_unpacked(const at::Tensor& t);

}  // namespace safe_ops::saved::softmax
