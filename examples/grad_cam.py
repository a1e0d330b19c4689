"""Grad-CAM on a network with in-place ReLUs, which a backward hook would forbid."""

import torch
from showcase import digit_batches
from torch import Tensor, nn
from torch.nn import functional as F

import safe_ops


def heat_map(model: nn.Module, layer: nn.Module, image: Tensor, digit: int) -> Tensor:
    seen: dict[str, Tensor] = {}
    with (
        layer.register_forward_hook(lambda _, args, out: seen.update(maps=out.detach())),
        layer.register_full_backward_hook(lambda _, into, out: seen.update(grad=out[0])),
    ):
        model(image)[0, digit].backward()
    heat = (seen["grad"].mean((2, 3), keepdim=True) * seen["maps"]).sum(1)[0].relu()
    return heat / heat.max()


def main() -> None:
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(True), nn.Conv2d(16, 16, 3, padding=1)]
    model = nn.Sequential(*layers, nn.ReLU(True), nn.Flatten(), nn.Linear(16 * 64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for pixels, labels in digit_batches(100):
        optimizer.zero_grad()
        F.cross_entropy(model(pixels.view(-1, 1, 8, 8)), labels).backward()
        optimizer.step()

    arguments = model, model[2], pixels[0].view(1, 1, 8, 8), int(labels[0])
    try:
        heat_map(*arguments)
    except RuntimeError as error:
        print(f"Stock PyTorch: {str(error).partition('. ')[0]}\n")
    try:
        safe_ops.diagnose(heat_map)(*arguments)
    except safe_ops.InplaceError as error:
        print(f"diagnose(): {error}\n")
    heat = safe_ops.protect(heat_map)(*arguments)
    print(f"Cured: under protect(), this {labels[0]} and where the network looks")
    for rows in zip(pixels[0].view(8, 8), heat, strict=True):
        print(
            *("".join(" .:*#"[round(4 * v)] * 2 for v in row.tolist()) for row in rows), sep="    "
        )


if __name__ == "__main__":
    main()
