"""A network that stock PyTorch refuses to train: its diagnosis, its cure, and less memory."""

import time

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

import safe_ops


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        out = F.relu(self.norm(self.conv(x)))
        out += x  # Overwrites the output that stock's relu has saved.
        return out


def load() -> tuple[Tensor, Tensor]:
    """The images and their labels, shuffled."""
    digits, order = load_digits(), torch.randperm(1797)
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    return images, torch.tensor(digits.target)[order]


def network() -> nn.Sequential:
    blocks = [Block(32) for _ in range(3)]
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1), *blocks, nn.Flatten(), nn.Linear(32 * 64, 10)
    )


def train(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Train on the first 1,500 digits, and return the accuracy on the others."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    batches = [batch for _ in range(8) for batch in torch.randperm(1500).split(50)]
    for batch in tqdm(batches, desc="  training", unit="batch"):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    with torch.no_grad():
        return (model.eval()(images[1500:]).argmax(1) == labels[1500:]).float().mean().item()


def main() -> None:
    torch.manual_seed(0)
    (images, labels), model = load(), network()

    print("Stock PyTorch:")
    try:
        F.cross_entropy(model(images[:50]), labels[:50]).backward()
    except RuntimeError as error:
        print(f"  RuntimeError: {str(error).partition(' Hint')[0]}\n")

    print("Under safe_ops.diagnose():")
    try:
        with safe_ops.diagnose():
            F.cross_entropy(model(images[:50]), labels[:50]).backward()
    except safe_ops.InplaceError as error:
        print(f"  InplaceError: {error}\n")

    print("The same network, after safe_ops.patch():", flush=True)
    safe_ops.patch()
    start = time.perf_counter()
    accuracy = train(model, images, labels)
    seconds = time.perf_counter() - start
    print(f"  backend     {safe_ops.active_backend('cpu')}")
    print(f"  accuracy    {accuracy:.1%} on {len(labels) - 1500} held-out digits")
    print(f"  time        {seconds:.1f} s")

    print("\nMemory, on a network of convolutions, norms and SiLU:\n")
    layers = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.SiLU()) for _ in range(8)]
    deep = nn.Sequential(model[0], *(layer for block in layers for layer in block))
    kept = safe_ops.memory_report(deep, images[:500]).kept
    share = kept["recompute()"] / kept["stock"]
    print(f"\nUnder safe_ops.recompute() it keeps {share:.0%} of stock's bytes.")


if __name__ == "__main__":
    main()
