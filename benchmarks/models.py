"""Models that others wrote, at sizes where activations outweigh weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F


class Task(NamedTuple):
    model: nn.Module
    loss: Callable[[], Tensor]
    blocks: list[nn.Module]  # What gradient checkpointing would wrap.


def _blocks(model: nn.Module, *classes: str) -> list[nn.Module]:
    return [layer for layer in model.modules() if type(layer).__name__ in classes]


def _classifier(model: nn.Module, batch: int, block: str, device: str) -> Task:
    model, images = model.to(device), torch.randn(batch, 3, 224, 224, device=device)
    return Task(model, lambda: model(images).float().square().mean(), _blocks(model, block))


def _vision(name: str, batch: int, block: str, device: str) -> Task:
    return _classifier(torchvision.models.get_model(name), batch, block, device)


def _frozen_norms(device: str) -> Task:
    task = _vision("resnet50", 8, "Bottleneck", device)
    for norm in _blocks(task.model, "BatchNorm2d"):
        norm.requires_grad_(False).eval()
    return task


def _vit(size: str, batch: int, device: str) -> Task:
    import timm

    return _classifier(timm.create_model(f"vit_{size}_patch16_224"), batch, "Block", device)


def _decoder(
    kind: str,
    width: int,
    layers: int,
    heads: int,
    device: str,
    *,
    lora: bool = False,
    words: int = 1000,
) -> Task:
    import transformers

    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    if kind == "llama":
        sizes |= {"intermediate_size": width * 11 // 4, "num_key_value_heads": heads}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=words, use_cache=False, bos_token_id=0, eos_token_id=0, **sizes
    )
    model: Any = transformers.AutoModelForCausalLM.from_config(config)
    return _language_task(model, device, lora, (4, 256))


def _pretrained(device: str) -> Any:
    """It comes from the Hugging Face Hub."""
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False, dtype="auto")
    return model.float().to(device)


def _smollm(device: str) -> Task:
    return _language_task(_pretrained(device), device, True, (2, 256))


def _with_reference(device: str) -> tuple[Task, Any, Tensor]:
    """A model with LoRA, a frozen one beside it, and two rows of tokens."""
    task = _smollm(device)
    tokens = torch.randint(1000, (2, 256), device=device)
    return task, _pretrained(device).requires_grad_(False), tokens


def _dpo(device: str, by_cross_entropy: bool = False) -> Task:
    """The rows are a chosen answer and a rejected one. The reference's scores are made once."""
    task, reference, tokens = _with_reference(device)

    def scores(model: Any) -> Tensor:
        if by_cross_entropy:
            labels = F.pad(tokens[:, 1:], (0, 1), value=-100).flatten()
            losses = F.cross_entropy(model(tokens).logits.flatten(0, 1), labels, reduction="none")
            return -losses.view(2, -1).sum(1)
        return (
            model(tokens).logits[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None]).sum((1, 2))
        )

    before = scores(reference)
    return task._replace(
        loss=lambda: -F.logsigmoid(-0.1 * (scores(task.model) - before).diff()).sum()
    )


def _distillation(device: str) -> Task:
    task, teacher, tokens = _with_reference(device)

    def softened(model: Any) -> Tensor:
        return (model(tokens).logits / 2).log_softmax(-1)

    def loss() -> Tensor:
        with torch.no_grad():
            target = softened(teacher)
        return F.kl_div(softened(task.model), target, reduction="batchmean", log_target=True)

    return task._replace(loss=loss)


def _language_task(model: Any, device: str, lora: bool, shape: tuple[int, int]) -> Task:
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    model, tokens = (
        model.to(device).train(),
        torch.randint(model.config.vocab_size, shape, device=device),
    )
    blocks = _blocks(model, "LlamaDecoderLayer", "GPT2Block")
    return Task(model, lambda: model(input_ids=tokens, labels=tokens).loss, blocks)


def _autocast(make: Callable[[str], Task], device: str) -> Task:
    task = make(device)
    return task._replace(loss=torch.autocast(device, torch.bfloat16)(task.loss))


_WORDY_LLAMA = functools.partial(_decoder, "llama", 256, 8, 4, words=32_000)


def _unet(device: str) -> Task:
    import diffusers

    model: Any = diffusers.UNet2DModel(sample_size=64, block_out_channels=(32, 64, 64, 128))
    model, noise = model.to(device), torch.randn(8, 3, 64, 64, device=device)
    blocks = _blocks(model, "ResnetBlock2D")
    return Task(model, lambda: model(noise, 10).sample.float().square().mean(), blocks)


# Each takes a device. With it are the targets of recompute(): shares of stock's peak and time.
TASKS: dict[str, tuple[Callable[[str], Task], float | None, float | None]] = {
    "ResNet-50": (functools.partial(_vision, "resnet50", 8, "Bottleneck"), 0.68, 1.10),
    "ResNet-50, frozen batch norm": (_frozen_norms, None, None),
    "MobileNetV2": (functools.partial(_vision, "mobilenet_v2", 4, "InvertedResidual"), 0.37, 1.25),
    "EfficientNet-B0": (functools.partial(_vision, "efficientnet_b0", 4, "MBConv"), 0.33, 1.25),
    "DenseNet-121": (functools.partial(_vision, "densenet121", 4, "_DenseLayer"), 0.45, None),
    "ConvNeXt-T": (functools.partial(_vision, "convnext_tiny", 4, "CNBlock"), 0.58, None),
    "ViT-S": (functools.partial(_vit, "small", 8), 0.67, None),
    "ViT-B": (functools.partial(_vit, "base", 4), 0.67, 1.05),
    "Llama, 256 wide": (functools.partial(_decoder, "llama", 256, 8, 4), 0.58, 1.12),
    "Llama, 1,024 wide": (functools.partial(_decoder, "llama", 1024, 3, 8), 0.68, 1.05),
    "Llama with LoRA": (functools.partial(_decoder, "llama", 256, 8, 4, lora=True), 0.65, None),
    "Llama, 32,000 words": (_WORDY_LLAMA, 0.50, 1.05),
    "Llama, 32,000 words, autocast": (functools.partial(_autocast, _WORDY_LLAMA), 0.58, 1.05),
    "SmolLM2-135M with LoRA": (_smollm, None, None),
    "SmolLM2-135M, DPO": (_dpo, 0.5, 1.05),
    "SmolLM2-135M, DPO by cross_entropy": (
        functools.partial(_dpo, by_cross_entropy=True),
        0.5,
        1.05,
    ),
    "SmolLM2-135M, distillation": (_distillation, 0.5, 1.05),
    "GPT-2": (functools.partial(_decoder, "gpt2", 256, 8, 4), 0.62, None),
    "UNet": (_unet, 0.55, None),
}
