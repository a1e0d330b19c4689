// Max pooling that keeps each winner's place within its window, and nothing else.
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "../torch_assumptions.h"
#include "backward.h"

namespace safe_ops {
namespace {

const Order kPlanar{0, 1, 2, 3}, kChannelsLast{0, 2, 3, 1};

Order image_order(const at::Tensor& x) {
  return x.suggest_memory_format() == at::MemoryFormat::ChannelsLast ? kChannelsLast
                                                                     : kPlanar;
}

at::DimVector planes_of(at::IntArrayRef s, const Order& order) {
  if (order == kChannelsLast) return {s[0], s[2], s[3], s[1]};
  return {s[0] * s[1], s[2], s[3], 1};
}

// The number of windows along one axis, or 0 where stock must serve or complain.
int64_t windows_along(int d, int64_t size, const Window& window, bool ceil_mode) {
  const int64_t kernel = window[0][d], stride = window[1][d], padding = window[2][d],
                dilation = window[3][d];
  if (least(kernel, least(stride, dilation)) < 1 || kernel >= kMostPlaces ||
      most(stride, dilation) >= 1 << 16 || padding < 0 || padding > kernel / 2 ||
      dilation > size)
    return 0;
  const int64_t span =
      size + 2 * padding - dilation * (kernel - 1) - 1 + (ceil_mode ? stride - 1 : 0);
  if (span < 0) return 0;
  return span / stride + !(ceil_mode && span / stride * stride >= size + padding);
}

struct MaxPoolBackward final : LinearBackward {
  Window window{};
  at::DimVector sizes;  // Of the input.
  int64_t bits = 8;

  std::vector<int64_t> settings() const override {
    std::vector<int64_t> all{bits};
    all.insert(all.end(), sizes.begin(), sizes.end());
    for (const auto& pair : window) all.insert(all.end(), pair.begin(), pair.end());
    return all;
  }
  NodePointer blank() const override {
    const auto node = make_node<MaxPoolBackward>();
    node->window = window;
    node->sizes = sizes;
    node->bits = bits;
    return node;
  }

  std::string name() const override { return "SafeMaxPoolBackward"; }

  at::Tensor pull(const at::Tensor& grad, const at::Tensor& packed,
                  const at::Tensor& dims) const override {
    if (is_recording() && grad.requires_grad()) return {};
    RECORD_FUNCTION("safe_ops::max_unpool", c10::ArrayRef<const c10::IValue>{});
    at::Tensor out;
    {
      const at::AutoDispatchBelowADInplaceOrView below;
      const Order order = read_order(dims, 4);
      out = allocate(sizes, dense_strides(sizes, order), grad, grad.scalar_type());
      unpool(in_order(grad, order), places_of(grad, packed),
             {window, planes_of(sizes, order), planes_of(grad.sizes(), order)}, out);
    }
    return anchored(out, anchors(), packed);
  }

  at::Tensor pull_with_stock_ops(const at::Tensor& grad, const at::Tensor& packed,
                                 const at::Tensor& dims) const override {
    const Order order = (Unseen(), read_order(dims, 4));
    const auto [index, is_inside] = winners(grad, packed, order);
    const int64_t planes = index.size(0), channels = index.size(2);
    const at::Tensor passed =
        at::where(is_inside, grad.permute(order).reshape(index.sizes()), 0);
    const at::Tensor sums = grad.new_zeros({planes, sizes[2] * sizes[3], channels})
                                .scatter_add(1, index, passed);
    if (order == kPlanar) return sums.view(sizes);
    return sums.view(planes_of(sizes, order)).permute({0, 3, 1, 2});
  }

  at::Tensor places_of(const at::Tensor& grad, const at::Tensor& packed) const {
    if (bits == 8) return packed.contiguous();
    const at::Tensor places = new_bytes(grad.numel(), packed);
    fold(places, bits, packed.contiguous(), true);
    return places;
  }

  // For [planes, windows, channels], each winner's place in its plane, if it has one.
  std::pair<at::Tensor, at::Tensor> winners(const at::Tensor& grad,
                                            const at::Tensor& packed,
                                            const Order& order) const {
    const Unseen unseen;
    const auto& [kernel, stride, padding, dilation] = window;
    const at::Tensor place =
        places_of(grad, packed).view(planes_of(grad.sizes(), order)).to(at::kLong);
    const auto along = [&](int d, const at::Tensor& steps) {
      const at::Tensor first =
          at::arange(place.size(d + 1), place.options()).mul(stride[d]).sub(padding[d]);
      return (d ? first.view({-1, 1}) : first.view({-1, 1, 1})).add(steps, dilation[d]);
    };
    const at::Tensor row = along(0, place.floor_divide(kernel[1])),
                     column = along(1, place.remainder(kernel[1]));
    const at::Tensor is_inside =
        place.lt(kernel[0] * kernel[1])
            .logical_and(row.clamp(0, sizes[2] - 1).eq(row))
            .logical_and(column.clamp(0, sizes[3] - 1).eq(column));
    return {column.add(row, sizes[3]).mul(is_inside).flatten(1, 2),
            is_inside.flatten(1, 2)};
  }
};

}  // namespace

at::Tensor try_max_pool(const at::Tensor& input, const Window& window, bool ceil_mode,
                        bool relu) {
  if (!is_served_under_modes(input) || !is_recording() || !input.requires_grad() ||
      !input.numel())
    return {};
  const at::Tensor x = input.dim() == 3 ? input.contiguous().unsqueeze(0) : input;
  if (x.dim() != 4 || (relu && !is_settled(input))) return {};
  const at::DimVector sizes{x.size(0), x.size(1),
                            windows_along(0, x.size(2), window, ceil_mode),
                            windows_along(1, x.size(3), window, ceil_mode)};
  if (!sizes[2] || !sizes[3] || window[0][0] * window[0][1] >= kMostPlaces) return {};
  if (!x.is_cpu() && !Pooling{window, at::DimVector(x.sizes()), sizes}.suits_gpu())
    return {};

  RECORD_FUNCTION("safe_ops::max_pool", (std::array<c10::IValue, 1>{x}),
                  at::sequence_number::peek());
  const auto node = make_node<MaxPoolBackward>();
  node->set_next_edges(autograd::collect_next_edges(x));
  node->inputs_are_anchors = true;
  node->window = window;
  node->sizes = at::DimVector(x.sizes());
  while (node->bits > 1 && window[0][0] * window[0][1] + relu <= 1 << node->bits / 2)
    node->bits /= 2;

  const Order order = image_order(input);
  at::Tensor out, packed;
  {
    const Unseen unseen;
    out = allocate(sizes, dense_strides(sizes, order), x, x.scalar_type());
    const at::Tensor places = packed = new_bytes(out.numel(), x);
    pool(in_order(x, order),
         {window, planes_of(x.sizes(), order), planes_of(sizes, order)}, relu, out,
         places);
    if (node->bits < 8) {
      packed = new_bytes(ceil_div(out.numel() * node->bits, 8), x);
      fold(places, node->bits, packed, false);
    }
  }
  Backward::attach(node, out, false, {packed, order_tensor(order)});
  if (!relu) node->watch.add_input(input);
  return input.dim() == 3 ? out.squeeze(0) : out;
}

}  // namespace safe_ops
