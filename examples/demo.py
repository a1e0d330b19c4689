"""Trains a residual network that stock PyTorch refuses to train. Run by ``make demo``."""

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


def bytes_kept(model: nn.Module, images: Tensor) -> int:
    """What one forward saves for backward, besides the model's own tensors."""
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: images):
        model(images)
    own = {tensor.data_ptr() for tensor in model.state_dict().values()}
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    return sum(size for address, size in storages.items() if address not in own)


def main() -> None:
    torch.manual_seed(0)
    digits, order = load_digits(), torch.randperm(1797)
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    labels = torch.tensor(digits.target)[order]
    train, test = slice(0, 1500), slice(1500, None)
    model = nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        Block(32),
        Block(32),
        Block(32),
        nn.Flatten(),
        nn.Linear(32 * 64, 10),
    )

    print("Stock PyTorch:")
    try:
        F.cross_entropy(model(images[:50]), labels[:50]).backward()
    except RuntimeError as error:
        print(f"  RuntimeError: {str(error).partition(' Hint')[0]}\n")
    stock_bytes = bytes_kept(model, images[:50])

    print("The same network, after safe_ops.patch():", flush=True)
    safe_ops.patch()
    our_bytes = bytes_kept(model, images[:50])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    start = time.perf_counter()
    batches = [batch for _ in range(8) for batch in torch.randperm(train.stop).split(50)]
    for batch in tqdm(batches, desc="  training", unit="batch"):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    seconds = time.perf_counter() - start

    with torch.no_grad():
        accuracy = (model.eval()(images[test]).argmax(1) == labels[test]).float().mean()
    print(f"  backend     {safe_ops.active_backend('cpu')}")
    print(f"  accuracy    {accuracy:.1%} on {len(labels[test])} held-out digits")
    print(f"  time        {seconds:.1f} s")
    # Masks alone save nothing here: the next convolution keeps the same tensor.
    print(f"  bytes kept  {our_bytes:,} for each batch (stock: {stock_bytes:,})")


if __name__ == "__main__":
    main()
