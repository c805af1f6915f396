"""Fine-tune every weight of a diffusion model with diffusers and accelerate.

python examples/ddpm_finetune.py --memory 700MiB
"""

import argparse
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMPipeline, DDPMScheduler
from sample_data import Pictures, endless
from torch.utils.data import DataLoader

from oomguard import oomguard
from oomguard.testing import limit_memory


def main(args):
    accelerator = Accelerator(gradient_accumulation_steps=args.accumulation_steps)
    set_seed(0, device_specific=True)
    pipeline = DDPMPipeline.from_pretrained(args.model)
    noising = DDPMScheduler.from_config(pipeline.scheduler.config)
    loader = DataLoader(Pictures(args.images, pipeline.unet.config.sample_size), args.batch_size, shuffle=True)
    optimizer = torch.optim.AdamW(pipeline.unet.parameters(), lr=1e-5)
    unet, optimizer, loader = accelerator.prepare(pipeline.unet.train(), optimizer, loader)

    @oomguard
    def train_step(images):
        with accelerator.accumulate(unet):
            noise = torch.randn_like(images)
            times = torch.randint(noising.config.num_train_timesteps, (len(images),), device=images.device)
            loss = F.mse_loss(unet(noising.add_noise(images, noise, times), times).sample, noise)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(unet.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    batches = endless(loader)
    for step in range(args.steps):
        accelerator.print(f"step {step}  loss {train_step(next(batches)['pixel_values']):.4f}")

    accelerator.print(train_step.guard.summary())
    if args.output and accelerator.is_main_process:
        pipeline.save_pretrained(args.output)
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google/ddpm-cifar10-32", help="a name on the Hub, or a folder")
    parser.add_argument("--images", help="a folder of images (default: crops of two photographs)")
    parser.add_argument("--steps", type=int, default=6, help="batches to train on")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--accumulation-steps", type=int, default=1)
    parser.add_argument("--output", help="a folder for the pipeline")
    parser.add_argument("--memory", help="rehearse a card of this size")
    args = parser.parse_args()
    with limit_memory(args.memory) if args.memory else nullcontext():
        main(args)
