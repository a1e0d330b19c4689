"""What the examples share: their data, and showing a failure, its diagnosis and its cure."""

from collections.abc import Callable, Iterator

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import safe_ops


def digit_batches(steps: int = 300) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of scikit-learn's digits: 64 pixels in [0, 1], and a label."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    for batch in torch.randint(len(pixels), (steps, 64)):
        yield pixels[batch].float() / 16, labels[batch]


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 96), nn.LeakyReLU(0.2), nn.Linear(96, outputs))


def encode(encoder: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """A sample of a VAE's code, and its divergence from the prior."""
    mean, log_variance = encoder(x).chunk(2, dim=1)
    code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
    return code, (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2


def reconstruction_loss(logits: Tensor, x: Tensor) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(logits, x, reduction="sum") / len(x)


def show(train: Callable[[bool], Iterator[float]], measure: str) -> None:
    """Run ``train(cured)``, which yields one figure per step, in all three ways."""
    torch.manual_seed(0)
    try:
        list(train(False))
    except RuntimeError as error:
        print(f"Stock PyTorch: {str(error).partition(' Hint')[0]}\n")
    try:
        with safe_ops.diagnose():
            list(train(False))
    except safe_ops.InplaceError as error:
        print(f"diagnose(): {error}\n")
    with safe_ops.diagnose():  # It stays quiet, which shows that the cure is whole.
        figures = torch.tensor(list(train(True)))
    print(f"Cured: {measure} went from {figures[:20].mean():.3f} to {figures[-20:].mean():.3f}")
