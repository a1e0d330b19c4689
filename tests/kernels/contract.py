"""What every set of kernels must do. A test module supplies the ``kernels`` fixture.

The oracle is the ``torch`` backend, which is made of stock's ops and is itself compared
with stock in tests/ops. So all of them give the same mask bytes.
"""

import pytest
import torch
import torch.nn.functional as F

from safe_ops._kernels import norms, reference
from safe_ops._kernels.activations import ACTIVATIONS, Activation
from safe_ops._kernels.formulas import FORMULAS

from ..harness import DTYPES, assert_same, values

each_type = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def is_for_a_gpu(kernels):
    is_emulated = getattr(kernels, "target", None) in ("cuda", "stand-in driver")
    return is_emulated or torch.get_default_device().type == "cuda"


def skewed(tensor, by):
    """A copy that starts this many elements past an aligned address."""
    return torch.cat([tensor.new_zeros(by), tensor])[by:]


def compare_map(kernels, formula, x, other=None, repeat=1, skew=0, inplace=False):
    gate = torch.randint(256, ((x.numel() + 7) // 8,), dtype=torch.uint8)
    results = []
    for implementation in (kernels, reference):
        source, mask = skewed(x, skew), gate.clone()
        out = source if inplace else skewed(torch.ones_like(x), skew)
        implementation.map(formula, 0.3, 1.7, source, other, repeat, out, mask)
        results.append((out, mask))
    for got, wanted in zip(*results, strict=True):
        assert_same(got, wanted)


class Contract:
    @each_type
    @pytest.mark.parametrize("formula", FORMULAS)
    def test_map_with_tails_unaligned_starts_and_nan(self, kernels, formula, dtype):
        for count, skew, inplace in [
            *[(count, 0, False) for count in (1, 8, 63, 64, 2048, 4213)],
            (131, 1, False),
            (1031, 3, True),
            (200, 0, True),
        ]:
            other = skewed(values(count, dtype=dtype), skew) if FORMULAS[formula].binary else None
            compare_map(kernels, formula, values(count, dtype=dtype), other, 1, skew, inplace)

    @each_type
    def test_map_broadcasts_its_second_operand(self, kernels, dtype):
        for outer, period, repeat in [(50, 3, 1), (4, 128, 1), (5, 100, 1), (3, 5, 49), (1, 1, 77)]:
            x = values(outer * period * repeat, dtype=dtype)
            compare_map(kernels, "add_relu", x, values(period, dtype=dtype), repeat)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
    def test_every_16_bit_value_converts_and_rounds(self, kernels, dtype):
        x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
        compare_map(kernels, "leak", x)
        compare_map(kernels, "add_relu", x, x.roll(3))

    def test_map_needs_no_mask_to_write_to(self, kernels):
        x, out = values(203), torch.empty(203)
        kernels.map("relu", 0.0, 0.0, x, None, 1, out, None)
        assert_same(out, x.relu())

    @pytest.mark.parametrize("invert", [False, True])
    def test_pack_is_least_significant_first_with_zero_padding(self, kernels, invert):
        for count, skew in [(1, 0), (9, 0), (64, 0), (77, 5), (4099, 0)]:
            flags = skewed(torch.rand(count) < 0.5, skew)
            mask = torch.full(((count + 7) // 8,), 255, dtype=torch.uint8)
            kernels.pack(flags, invert, mask)
            wanted = sum(1 << i for i, flag in enumerate(flags.tolist()) if flag != invert)
            assert int.from_bytes(bytes(mask.tolist()), "little") == wanted

    @each_type
    @pytest.mark.parametrize("edges", [False, True])
    def test_argmax_takes_the_first_tie_and_the_first_nan(self, kernels, dtype, edges):
        for shape in [(5, 1, 1), (9, 7, 1), (6, 333, 1), (2, 41, 3), (2, 17, 300), (2, 1100, 2)]:
            x = values(*shape, dtype=dtype, edges=edges).round()
            x[0] = -torch.inf
            index = torch.full((shape[0], 1, shape[2]), -1)
            kernels.argmax(x, index)
            assert_same(index, x.argmax(1, keepdim=True))

    @each_type
    @pytest.mark.parametrize("edges", [False, True])
    def test_k_largest_take_the_first_ties_and_nan(self, kernels, dtype, edges):
        for shape in [(5, 2, 1), (9, 64, 1), (2, 41, 3), (3, 512, 1), (3, 2100, 1), (2, 700, 2)]:
            x = values(*shape, dtype=dtype, edges=edges).round()
            x[0], x[1, :, 0] = -torch.inf, torch.arange(shape[1])
            ranked = x.argsort(dim=1, descending=True, stable=True)
            for k in {1, 2, min(7, shape[1]), min(40, shape[1]), shape[1]}:
                is_short = dtype != torch.float64 and k <= 8 and shape[1] <= 512
                if getattr(kernels, "target", None) == "cuda" and k > 1 and not is_short:
                    continue  # There the kernel only makes keys for stock's topk.
                index = torch.full((shape[0], k, shape[2]), -1)
                kernels.argmax(x, index)
                assert_same(index.sort(1).values, ranked[:, :k].sort(1).values)

    @each_type
    def test_put_passes_over_an_index_out_of_range(self, kernels, dtype):
        out, index = (torch.zeros(2, 4, 3, dtype=dtype), torch.tensor([[0, 3, 4], [-1, 2**40, 1]]))
        kernels.put(out, index[:, None], 1.0)
        assert out.nonzero().tolist() == [[0, 0, 0], [0, 3, 1], [1, 1, 2]]
        assert out.sum() == 3
        kernels.put(out.zero_(), index.view(2, 3, 1).expand(2, 3, 3).contiguous(), 1.0)
        assert out.sum(2).tolist() == [[3, 0, 0, 3], [0, 3, 0, 0]]

    def test_hardtanh_passes_the_gradient_at_nan_as_on_cuda(self, kernels):
        x, mask = torch.tensor([torch.nan, 0, -1, 1]), torch.zeros(1, dtype=torch.uint8)
        kernels.map("hardtanh", -1.0, 1.0, x, None, 1, x, mask)
        assert mask.item() == 0b0011


class PoolContract:
    """Only the native backends pool. The oracle is stock's op."""

    @each_type
    @pytest.mark.parametrize(
        "window",
        [
            ((2, 2), (2, 2), (0, 0), (1, 1)),
            ((3, 3), (2, 2), (1, 1), (1, 1)),
            ((2, 3), (1, 1), (1, 1), (2, 2)),
            ((1, 4), (2, 3), (0, 2), (1, 1)),
        ],
        ids=str,
    )
    def test_pool_and_unpool(self, kernels, dtype, window):
        if window[3] != (1, 1) and is_for_a_gpu(kernels):
            pytest.skip("a GPU leaves dilated pooling to stock")
        for shape, relu in [
            ((3, 5, 71, 1), True),
            ((2, 4, 5, 1), False),
            ((2, 5, 6, 19), False),
            ((1, 4, 5, 3), True),
            ((2, 7, 6, 16), True),
        ]:
            x = values(*shape, dtype=dtype).round()
            x[0, :2] = -torch.inf
            images = x.permute(0, 3, 1, 2).contiguous().cpu().requires_grad_()
            wanted = F.max_pool2d(images.relu() if relu else images, *window, True)
            grad = torch.randint_like(wanted, -4, 4)
            wanted.backward(grad)
            grad = grad.permute(0, 2, 3, 1).contiguous().to(x.device)
            out, back = torch.ones_like(grad), torch.ones_like(x)
            places = torch.ones_like(grad, dtype=torch.uint8)
            kernels.pool(x, window, relu, out, places)
            kernels.unpool(grad, places, window, back)
            assert_same(out.cpu(), wanted.detach().permute(0, 2, 3, 1), zero_signs=False)
            assert_same(back.cpu(), images.grad.permute(0, 2, 3, 1), zero_signs=False)

    @pytest.mark.parametrize("bits", [1, 2, 4])
    def test_fold_and_unfold(self, kernels, bits):
        for count in (1, 7, 8, 9, 1000, 1031):
            places = torch.randint(1 << bits, (count,), dtype=torch.uint8)
            size = (count * bits + 7) // 8
            packed, back = places.new_full((size,), 255), torch.full_like(places, 255)
            kernels.fold(places, bits, packed, False)
            listed = places.tolist()
            assert packed.tolist() == [
                sum(place << bits * row for row, place in enumerate(listed[byte::size]))
                for byte in range(size)
            ]
            kernels.fold(back, bits, packed, True)
            assert_same(back, places)

    def test_unpool_passes_over_a_place_outside_the_input(self, kernels):
        places = torch.tensor([0, 255, 9, 8], dtype=torch.uint8).view(1, 2, 2, 1)
        out = torch.ones(1, 2, 2, 1)
        kernels.unpool(torch.ones_like(out), places, ((3, 3), (1, 1), (1, 1), (1, 1)), out)
        assert not out.any()


def value_and_slope(kernels, formula, z):
    """Of an activation in float32, after a norm that changes nothing."""
    x, one = z.view(1, 1, -1), torch.ones(1)
    inputs = {"x": x, "residual": x, "grad": torch.ones_like(x), "weight": one, "bias": one * 0}
    inputs |= {"mean": one * 0, "var": one * (1 - norms.EPS)}
    found = norms.run(kernels, norms.Case(x.shape, x.dtype, Activation(formula), False), inputs)
    return (found[name].cpu().double().view(-1) for name in ("out", "grad_x"))


class NormContract:
    """The optional family. Its oracle is stock's norms in float64."""

    @each_type
    @pytest.mark.parametrize("formula", ["copy", *ACTIVATIONS])
    def test_norm_with_ragged_runs_in_both_layouts(self, kernels, dtype, formula):
        activation = Activation(formula, 0.25, 6.0)
        planes = [(3, 5, 2), (4, 3, 49), (1, 6, 64), (9, 2, 1100), (70, 4, 7)]
        rows = [(5, 1, 1), (33, 7, 1), (20, 24, 1), (300, 32, 1), (11, 265, 1), (70, 136, 1)]
        for number, shape in enumerate([*planes, *rows]):
            for trains in (True, False):
                has_residual = not activation.is_smooth() and number % 2 == trains
                case = norms.Case(shape, dtype, activation, trains, has_residual, number % 3 == 0)
                norms.compare(kernels, case, torch.get_default_device())

    @each_type
    @pytest.mark.parametrize("activation", ["leaky_relu", "silu", "gelu"])
    def test_norm_of_several_samples_and_groups(self, kernels, dtype, activation):
        planes = [
            ((3, 4, 49), 3, 1),
            ((2, 6, 20), 2, 6),
            ((1, 70, 11), 1, 35),
            ((2, 2, 25001), 2, 2),
        ]
        rows = [((60, 8, 1), 3, 4), ((40, 70, 1), 2, 35), ((9, 7, 1), 1, 7), ((3300, 10, 1), 2, 5)]
        for number, (shape, samples, group) in enumerate([*planes, *rows]):
            has_mask = activation == "leaky_relu" and number % 3 > 0
            case = norms.Case(
                shape,
                dtype,
                Activation(activation, 0.25),
                True,
                has_mask,
                number % 2,
                samples,
                group,
            )
            norms.compare(kernels, case, torch.get_default_device())

    @pytest.mark.parametrize(
        ("formula", "atol"), [("silu", 1e-35), ("gelu", 1e-7), ("gelu_tanh", 1e-7), ("mish", 1e-7)]
    )
    def test_smooth_activation_over_the_whole_range(self, kernels, formula, atol):
        huge = 1e18 if formula == "gelu_tanh" else 1e30  # Beyond that, stock's slope is NaN.
        z = torch.cat([torch.linspace(-110, 110, 4001), torch.tensor([-huge, huge, 0])])
        exact = Activation(formula).stock(leaf := z.cpu().double().requires_grad_())
        value, slope = value_and_slope(kernels, formula, z)
        torch.testing.assert_close(value, exact, rtol=5e-7, atol=atol)
        torch.testing.assert_close(
            slope, torch.autograd.grad(exact.sum(), leaf)[0], rtol=0, atol=2e-6
        )

    def test_hardswish_has_the_devices_slope_at_nan(self, kernels):
        z = torch.full((64,), torch.nan)
        slope = [*value_and_slope(kernels, "hardswish", z)][1]
        assert (slope == 1).all() if is_for_a_gpu(kernels) else slope.isnan().all()

    def test_norm_passes_the_check_that_first_use_makes(self, kernels):
        for case in norms.cases():
            norms.compare(kernels, case, torch.get_default_device())
