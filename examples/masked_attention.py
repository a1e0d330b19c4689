"""Causal attention that learns to predict each row of a digit from the rows above it."""

import torch
from showcase import digit_batches
from torch import Tensor, nn
from torch.nn import functional as F

import safe_ops


class CausalAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.out = nn.Linear(8, 3 * width), nn.Linear(width, 8)
        self.hide = safe_ops.SafeMaskedFill(-torch.inf, inplace=True)

    def forward(self, rows: Tensor) -> Tensor:
        query, key, value = self.project(rows).chunk(3, -1)
        scores = query @ key.mT / query.size(-1) ** 0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        # Backward keeps one bit for each element of the mask, however large the batch is.
        return self.out(self.hide(scores, future).softmax(-1) @ value)


def main() -> None:
    torch.manual_seed(0)
    model, losses = CausalAttention(32), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for images, _ in digit_batches():
        rows = images.view(-1, 8, 8)
        optimizer.zero_grad()
        loss = F.mse_loss(model(rows[:, :-1]), rows[:, 1:])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
