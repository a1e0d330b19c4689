"""A VAE that hides the label from an adversary. One forward gives both their losses."""

from collections.abc import Iterator

import torch
from showcase import digit_batches, encode, mlp, reconstruction_loss, show
from torch.nn import functional as F


def train(cured: bool) -> Iterator[float]:
    encoder, decoder, adversary = mlp(64, 16), mlp(18, 64), mlp(8, 10)
    vae = [*encoder.parameters(), *decoder.parameters()]
    vae_optimizer = torch.optim.Adam(vae, 3e-3)
    adversary_optimizer = torch.optim.Adam(adversary.parameters(), 3e-3)
    for x, label in digit_batches():
        code, divergence = encode(encoder, x)
        error = reconstruction_loss(decoder(torch.cat([code, F.one_hot(label, 10)], 1)), x)
        adversary_loss = F.cross_entropy(adversary(code), label)
        vae_loss = error + divergence - adversary_loss

        adversary_optimizer.zero_grad()
        vae_optimizer.zero_grad()
        if cured:  # Each loss reaches its own parameters only, before either step.
            adversary_loss.backward(inputs=list(adversary.parameters()), retain_graph=True)
            vae_loss.backward(inputs=vae)
            adversary_optimizer.step()
        else:
            adversary_loss.backward(retain_graph=True)
            adversary_optimizer.step()
            vae_optimizer.zero_grad()
            vae_loss.backward()
        vae_optimizer.step()
        yield error.item()


if __name__ == "__main__":
    show(train, "the reconstruction loss")
