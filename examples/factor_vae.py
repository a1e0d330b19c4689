"""A FactorVAE whose critic's loss walks back into an encoder that has been stepped."""

from collections.abc import Iterator

import torch
from showcase import digit_batches, encode, mlp, reconstruction_loss, show
from torch.nn import functional as F


def train(cured: bool) -> Iterator[float]:
    encoder, decoder, critic = mlp(64, 16), mlp(8, 64), mlp(8, 2)
    vae_optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
    critic_optimizer = torch.optim.Adam(critic.parameters(), 1e-3)
    for x, _ in digit_batches():
        code, divergence = encode(encoder, x)
        logits, error = critic(code), reconstruction_loss(decoder(code), x)
        total_correlation = (logits[:, 0] - logits[:, 1]).mean()
        vae_optimizer.zero_grad()
        (error + divergence + 3 * total_correlation).backward(retain_graph=not cured)
        vae_optimizer.step()

        if cured:  # The critic's loss has no business with the encoder.
            logits = critic(code.detach())
        shuffled = torch.stack([c[torch.randperm(len(c))] for c in code.detach().t()], 1)
        is_shuffled = torch.arange(2).repeat_interleave(len(x))
        critic_optimizer.zero_grad()
        F.cross_entropy(torch.cat([logits, critic(shuffled)]), is_shuffled).backward()
        critic_optimizer.step()
        yield error.item()


if __name__ == "__main__":
    show(train, "the reconstruction loss")
