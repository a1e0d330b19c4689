"""A GAN whose generator reuses scores from before the discriminator's step."""

from collections.abc import Iterator

import torch
from showcase import digit_batches, mlp, show
from torch.nn import functional as F


def train(cured: bool) -> Iterator[float]:
    generator, discriminator = mlp(16, 64), mlp(64, 1)
    generator_optimizer = torch.optim.Adam(generator.parameters(), 1e-3, (0.5, 0.999))
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), 3e-3, (0.5, 0.999))
    for real, _ in digit_batches():
        fake = generator(torch.randn(len(real), 16)).sigmoid()
        score = discriminator(fake.detach() if cured else fake)
        discriminator_optimizer.zero_grad()
        loss = F.softplus(score).mean() + F.softplus(-discriminator(real)).mean()
        loss.backward(retain_graph=not cured)
        discriminator_optimizer.step()

        if cured:  # A second forward, through the discriminator as it now is.
            score = discriminator(fake)
        generator_optimizer.zero_grad()
        F.softplus(-score).mean().backward()
        generator_optimizer.step()
        yield (fake.mean(0) - real.mean(0)).abs().mean().item()


if __name__ == "__main__":
    show(train, "the gap between the mean fake and the mean real digit")
