"""The three jobs that the speed benchmarks train, built from configs. They are larger on a GPU."""

import ctypes
import platform
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LARGE = DEVICE == "cuda"

if not LARGE and platform.libc_ver()[0] == "glibc":
    # Keep freed memory, as CUDA's allocator does. Page faults would bill each contender for the one before it.
    M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)


@dataclass
class Job:
    model: nn.Module
    loss: Callable
    batch: tuple
    set_checkpointing: Callable

    def __post_init__(self):
        self.model.to(DEVICE).train()
        self.batch = tuple(tensor.to(DEVICE) for tensor in self.batch)
        self.rows = len(self.batch[0])
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], lr=1e-5)

    def occupy(self):
        """A simulated card counts a tensor from its first use, so use all that a real one would be holding."""
        self.optimizer.zero_grad()
        state = [tensor for entry in self.optimizer.state.values() for tensor in entry.values()]
        with torch.no_grad():
            torch._foreach_norm([*self.model.parameters(), *state])


def transformer_lora():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers, length = (1024, 16, 1024) if LARGE else (192, 4, 96)
    config = LlamaConfig(
        vocab_size=1024, hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers, num_attention_heads=4
    )
    base = LlamaForCausalLM(config)
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    base.activation_checkpointing_enable()
    base.disable_input_require_grads()

    def set_checkpointing(on):
        for layer in (base.model, *base.model.layers):
            layer.gradient_checkpointing = on

    set_checkpointing(False)
    tokens = torch.randint(1024, (24, length))
    return Job(
        model, lambda x, y: model(input_ids=x, labels=y, use_cache=False).loss, (tokens, tokens), set_checkpointing
    )


def diffusion_unet():
    from diffusers import UNet2DConditionModel

    width, side = (128, 64) if LARGE else (32, 24)
    model = UNet2DConditionModel(
        block_out_channels=(width, 2 * width),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=64,
    )

    def loss(latents, text):
        noise, time = torch.randn_like(latents), torch.randint(1000, (len(latents),), device=DEVICE)
        return F.mse_loss(model(latents + noise, time, text).sample, noise)

    model.enable_gradient_checkpointing()
    switches = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]

    def set_checkpointing(on):
        for module in switches:
            module.gradient_checkpointing = on

    set_checkpointing(False)
    return Job(model, loss, (torch.randn(24, 4, side, side), torch.randn(24, 8, 64)), set_checkpointing)


class ConvNet(nn.Module):
    """With GroupNorm, since hand-written accumulation over BatchNorm would be another training."""

    def __init__(self, width, depth):
        super().__init__()
        self.stem, self.head, self.checkpointing = nn.Conv2d(3, width, 3, padding=1), nn.Linear(width, 10), False

        def half():
            return nn.GroupNorm(8, width), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)

        self.blocks = nn.ModuleList(nn.Sequential(*half(), *half()) for _ in range(depth))

    def forward(self, images):
        x = self.stem(images)
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpointing else block(x))
        return self.head(x.mean((2, 3)))


def convolutional_net():
    width, depth, side = (128, 12, 96) if LARGE else (32, 6, 32)
    model = ConvNet(width, depth)
    batch = torch.randn(48, 3, side, side), torch.randint(10, (48,))
    return Job(model, lambda x, y: F.cross_entropy(model(x), y), batch, lambda on: setattr(model, "checkpointing", on))


WORKLOADS = {"LoRA": transformer_lora, "UNet": diffusion_unet, "ConvNet": convolutional_net}
