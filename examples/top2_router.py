"""A mixture of experts whose router takes the two best experts for each digit."""

import torch
from showcase import digit_batches, mlp
from torch import Tensor, nn
from torch.nn import functional as F

import safe_ops


class Mixture(nn.Module):
    def __init__(self, experts: int) -> None:
        super().__init__()
        self.router = nn.Linear(64, experts)
        self.experts = nn.ModuleList(mlp(64, 10) for _ in range(experts))

    def forward(self, x: Tensor) -> Tensor:
        scores = self.router(x).softmax(-1)
        # Two ones in each row. The gradient passes straight through, so every score learns.
        chosen = safe_ops.scatter_onehot(scores, k=2, hard=True)
        weights = F.normalize(chosen * scores, p=1, dim=-1)
        out = x.new_zeros(len(x), 10)
        for number, expert in enumerate(self.experts):
            rows = chosen[:, number].nonzero()[:, 0]
            out.index_add_(0, rows, weights[rows, number, None] * expert(x[rows]))
        return out


def main() -> None:
    torch.manual_seed(0)
    model, losses = Mixture(experts=6), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for images, labels in digit_batches():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}")


if __name__ == "__main__":
    main()
