"""A LoRA on a Stable Diffusion 1.x or 2.x pipeline, with accelerate and peft.

With no --model it trains a tiny random pipeline, which takes seconds on a CPU:

python examples/text_to_image_lora.py --memory 24MiB
accelerate launch examples/text_to_image_lora.py --model FOLDER --images FOLDER --steps 1000 --output FOLDER

Two processes with no GPU:

ACCELERATE_USE_CPU=1 accelerate launch --multi_gpu --num_processes 2 examples/text_to_image_lora.py --memory 24MiB
"""

import argparse
import json
import string
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import AutoencoderKL, DDIMScheduler, DDPMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from diffusers.training_utils import cast_training_params
from diffusers.utils import convert_state_dict_to_diffusers
from peft import LoraConfig, get_peft_model_state_dict
from sample_data import Pictures, endless
from torch.utils.data import DataLoader
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from oomguard import oomguard
from oomguard.testing import limit_memory


def tiny_pipeline():
    letters = [letter + ending for ending in ("", "</w>") for letter in string.ascii_lowercase]
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        tokenizer = CLIPTokenizer.from_pretrained(folder, model_max_length=24)
    text = CLIPTextConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=0,
        eos_token_id=1,
    )
    vae = AutoencoderKL(
        block_out_channels=(16, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=8,
    )
    unet = UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
    )
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    return StableDiffusionPipeline(
        vae, CLIPTextModel(text), tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )


def main(args):
    accelerator = Accelerator(gradient_accumulation_steps=args.accumulation_steps, mixed_precision=args.precision)
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(accelerator.mixed_precision, torch.float32)
    set_seed(0)
    pipeline = StableDiffusionPipeline.from_pretrained(args.model) if args.model else tiny_pipeline()
    vae, text_encoder, tokenizer, unet = pipeline.vae, pipeline.text_encoder, pipeline.tokenizer, pipeline.unet
    noising = DDPMScheduler.from_config(pipeline.scheduler.config)
    for model in (vae, text_encoder, unet):
        model.requires_grad_(False).eval().to(accelerator.device, dtype)
    attention = ["to_q", "to_k", "to_v", "to_out.0"]
    unet.add_adapter(LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules=attention))
    cast_training_params(unet)
    weights = [weight for weight in unet.parameters() if weight.requires_grad]

    size = args.resolution or unet.config.sample_size * pipeline.vae_scale_factor
    loader = DataLoader(Pictures(args.images, size), args.batch_size, shuffle=True)
    unet, optimizer, loader = accelerator.prepare(unet.train(), torch.optim.AdamW(weights, lr=args.lr), loader)
    set_seed(0, device_specific=True)

    @oomguard
    def train_step(pixel_values, input_ids):
        with accelerator.accumulate(unet):
            latents = vae.encode(pixel_values.to(dtype)).latent_dist.sample() * vae.config.scaling_factor
            noise = torch.randn_like(latents)
            times = torch.randint(noising.config.num_train_timesteps, (len(latents),), device=latents.device)
            prediction = unet(noising.add_noise(latents, noise, times), times, text_encoder(input_ids)[0]).sample
            predicts_noise = noising.config.prediction_type == "epsilon"
            target = noise if predicts_noise else noising.get_velocity(latents, noise, times)
            loss = F.mse_loss(prediction.float(), target.float())
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    batches = endless(loader)
    for step in range(args.steps):
        batch = next(batches)
        tokens = tokenizer(batch["caption"], padding="max_length", truncation=True, return_tensors="pt")
        loss = train_step(batch["pixel_values"], tokens.input_ids.to(accelerator.device))
        accelerator.print(f"step {step}  loss {accelerator.gather(loss).mean().item():.4f}")

    accelerator.print(train_step.guard.summary())
    if args.output and accelerator.is_main_process:
        adapter = get_peft_model_state_dict(accelerator.unwrap_model(unet))
        StableDiffusionPipeline.save_lora_weights(args.output, convert_state_dict_to_diffusers(adapter))
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a name on the Hub, or a folder (default: a tiny random pipeline)")
    parser.add_argument("--images", help="a folder of images with captions in .txt files (default: two photographs)")
    parser.add_argument("--resolution", type=int, help="default: the pipeline's own")
    parser.add_argument("--steps", type=int, default=10, help="batches to train on")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--accumulation-steps", type=int, default=1)
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--precision", choices=["no", "fp16", "bf16"], help="default: accelerate's setting")
    parser.add_argument("--output", help="a folder for the adapter, which load_lora_weights reads")
    parser.add_argument("--memory", help="rehearse a card of this size")
    args = parser.parse_args()
    with limit_memory(args.memory) if args.memory else nullcontext():
        main(args)
