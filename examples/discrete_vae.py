"""A discrete VAE that scatters a 1 into the output that its softmax has saved."""

from collections.abc import Iterator

import torch
from showcase import digit_batches, mlp, reconstruction_loss, show

import safe_ops


def train(cured: bool) -> Iterator[float]:
    encoder, decoder = mlp(64, 8 * 10), mlp(8 * 10, 64)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
    for x, _ in digit_batches():
        logits = encoder(x).view(-1, 8, 10)
        log_prior_ratio = logits.log_softmax(2) + torch.tensor(10.0).log()
        divergence = (logits.softmax(2) * log_prior_ratio).sum((1, 2)).mean()
        gumbel_noise = -torch.empty_like(logits).exponential_().log()
        code = (logits + gumbel_noise).softmax(2)
        if cured:  # This hands the softmax a copy before it writes.
            safe_ops.scatter_onehot(code, 2, inplace=True)
        else:
            code.scatter_(2, code.argmax(2, keepdim=True), 1.0)
        error = reconstruction_loss(decoder(code.flatten(1)), x)
        optimizer.zero_grad()
        (error + 0.1 * divergence).backward()
        optimizer.step()
        yield error.item()


if __name__ == "__main__":
    show(train, "the reconstruction loss")
