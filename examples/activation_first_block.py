"""A residual block whose in-place activation overwrites what its shortcut has saved.

A mask cannot cure this: the convolution needs those values. So write out of place.
"""

from collections.abc import Iterator

import torch
from showcase import digit_batches, show
from torch import Tensor, nn
from torch.nn import functional as F

from safe_ops import SafeLeakyReLU


class Block(nn.Module):
    def __init__(self, cured: bool) -> None:
        super().__init__()
        self.shortcut, self.conv = nn.Conv2d(8, 16, 1), nn.Conv2d(8, 16, 3, padding=1)
        self.activation = SafeLeakyReLU(0.2) if cured else nn.LeakyReLU(0.2, inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.shortcut(x)
        return shortcut + self.conv(self.activation(x))


def train(cured: bool) -> Iterator[float]:
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1), Block(cured), nn.Flatten(), nn.Linear(1024, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for x, label in digit_batches(100):
        loss = F.cross_entropy(model(x.view(-1, 1, 8, 8)), label)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


if __name__ == "__main__":
    show(train, "the classification loss")
