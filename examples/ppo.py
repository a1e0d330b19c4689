"""PPO, as a bandit that names digits, with old log-probabilities that keep their graph."""

from collections.abc import Iterator

import torch
from showcase import digit_batches, mlp, show
from torch.distributions import Categorical


def train(cured: bool) -> Iterator[float]:
    policy = mlp(64, 10)
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    for pixels, labels in digit_batches(150):
        choices = Categorical(logits=policy(pixels))
        actions = choices.sample()
        old_log_probabilities = choices.log_prob(actions)
        if cured:
            old_log_probabilities = old_log_probabilities.detach()
        rewards = (actions == labels).float()
        advantages = rewards - rewards.mean()
        for _ in range(3):
            log_probabilities = Categorical(logits=policy(pixels)).log_prob(actions)
            ratio = (log_probabilities - old_log_probabilities).exp()
            loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
            optimizer.zero_grad()
            loss.backward(retain_graph=not cured)
            optimizer.step()
        yield 1 - rewards.mean().item()


if __name__ == "__main__":
    show(train, "the share of wrong guesses")
