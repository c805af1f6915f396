from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from oomguard._images import CannotShrink, shrink
from oomguard.testing import limit_memory


def convolutions(halvings, channels=3):
    return nn.Sequential(*(nn.Conv2d(channels, channels, 3, stride=2, padding=1) for _ in range(halvings)))


def unet(channels=4):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 3, "up_block_types": ["UpBlock2D"] * 3}
    sizes = {"block_out_channels": [4] * 3, "layers_per_block": 1, "norm_num_groups": 2, "attention_head_dim": 2}
    return UNet2DModel(in_channels=channels, out_channels=channels, **blocks, **sizes)


def vae():
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return AutoencoderKL(block_out_channels=[4, 4], norm_num_groups=2, **blocks)


def ramp(*shape):
    """Each value is its own position across the picture, from 0 to 1."""
    return ((torch.arange(shape[-1]) + 0.5) / shape[-1]).expand(shape).clone()


@pytest.mark.parametrize("shape", [(2, 3, 32, 64), (2, 3, 5, 32, 64), (2, 5, 3, 32, 64), (2, 3, 16, 32, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.uint8])
def test_images_and_video_keep_their_content_and_type(shape, dtype):
    top = 255 if dtype == torch.uint8 else 1
    labels = torch.tensor([1, 7])
    small, same = shrink(((ramp(*shape) * top).to(dtype), labels), 0.5, [convolutions(2)])
    assert (small.shape, small.dtype) == ((*shape[:-2], 16, 32), dtype)
    torch.testing.assert_close(small.float() / top, ramp(*small.shape), atol=0.01, rtol=0)
    assert same is labels


@pytest.mark.parametrize(
    ("size", "halvings", "scale", "expected"),
    [
        ((64, 64), 4, 0.7, (48, 48)),
        ((64, 128), 4, 0.7, (48, 96)),
        ((224, 224), 5, 0.5, (128, 128)),
        ((480, 720), 4, 0.75, (384, 576)),
        ((28, 28), 3, 0.7, (20, 20)),
        ((37, 53), 0, 0.5, (19, 27)),
    ],
)
def test_aspect_ratio_and_multiple(size, halvings, scale, expected):
    assert shrink(torch.rand(1, 3, *size), scale, [convolutions(halvings)]).shape[-2:] == expected


def test_no_smaller_size_is_a_refusal():
    with pytest.raises(CannotShrink, match="multiples of 32"):
        shrink(torch.rand(1, 3, 32, 32), 0.5, [convolutions(5)])


def test_the_multiple_of_a_vae_and_a_unet_is_their_product():
    encoder, denoiser = vae(), unet()
    for models in ([encoder, denoiser], [nn.ModuleList([encoder, denoiser])]):
        small = shrink({"pixel_values": torch.rand(1, 3, 64, 64)}, 0.55, models)["pixel_values"]
        assert small.shape == (1, 3, 40, 40)
    assert denoiser(encoder.encode(small).latent_dist.mode(), 1).sample.shape == (1, 4, 20, 20)


def test_the_multiple_of_patches_residual_blocks_and_a_shared_pool():
    from transformers import ResNetConfig, ResNetModel, ViTConfig, ViTModel

    vit = ViTModel(ViTConfig(patch_size=14, hidden_size=4, num_hidden_layers=1, num_attention_heads=1))
    resnet = ResNetModel(ResNetConfig(embedding_size=4, hidden_sizes=[4] * 4, depths=[1] * 4))
    shared_pool = nn.ModuleList([nn.MaxPool2d(2), *(nn.ConvTranspose2d(3, 3, 2, 2) for _ in range(3))])
    sides = [shrink(torch.rand(1, 3, 224, 224), 0.51, [model]).shape[-1] for model in (vit, resnet, shared_pool)]
    assert sides == [126, 128, 120]


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32])
@pytest.mark.parametrize("shape", [(2, 32, 32), (2, 1, 32, 32), (2, 16, 16)])
@pytest.mark.parametrize("name", ["labels", None])
def test_label_maps_are_never_blended(name, shape, dtype):
    labels = (torch.randint(3, shape) * 100).to(dtype)
    if name is None and shape[-1] == 16 and dtype.is_floating_point:
        name = "target"
    images = torch.rand(2, 3, 32, 32)
    small = shrink({"images": images, name: labels}, 0.75, [])[name] if name else shrink((images, labels), 0.75, [])[1]
    assert (small.shape[-1], small.dtype) == (shape[-1] * 0.75, dtype)
    assert small.unique().tolist() == [0, 100, 200]


def test_masks_and_control_images_stay_aligned():
    image = ramp(2, 3, 64, 64)
    batch = {"pixel_values": image, "hint": ramp(2, 3, 128, 128), "m": (image[:, :1] > 0.5).float()}
    batch["pixel_mask"] = ramp(2, 8, 8) > 0.5
    small = shrink(batch, 0.7, [])
    assert [tensor.shape[-1] for tensor in small.values()] == [48, 96, 48, 6]
    assert torch.equal(small["m"], (small["pixel_values"][:, :1] > 0.5).float())
    assert torch.equal(small["pixel_mask"], ramp(2, 6, 6) > 0.5)


@pytest.mark.parametrize("known_by", ["name", "channels", "config"])
def test_latents_are_cropped_with_everything_beside_them(known_by):
    latents = torch.randn(2, 4, 16, 32) if known_by == "channels" else torch.rand(2, 4, 16, 32)
    name, models = "latents" if known_by == "name" else "x", [unet()] if known_by == "config" else []
    control, mask = torch.rand(2, 3, 128, 256), torch.rand(2, 1, 16, 32)
    small = shrink({name: latents, "control": control, "mask": mask}, 0.5, models)
    assert torch.equal(small[name], latents[..., 4:12, 8:24])
    assert torch.equal(small["mask"], mask[..., 4:12, 8:24])
    assert torch.equal(small["control"], control[..., 32:96, 64:192])


def test_a_pixel_space_unet_gets_interpolated_images():
    small = shrink(ramp(1, 3, 32, 32), 0.5, [unet(3)])
    torch.testing.assert_close(small, ramp(1, 3, 16, 16), atol=0.01, rtol=0)


def test_text_and_other_fields_are_left_alone():
    rest = {
        "prompt_embeds": torch.randn(2, 32, 32),
        "attention_mask": torch.zeros(2, 1, 32, 32),
        "context": torch.randn(2, 77, 64),
        "input_ids": torch.ones(2, 4, dtype=torch.long),
        "soft": torch.rand(2, 4).softmax(-1),
        "timesteps": torch.tensor([32, 500]),
        "image_id": torch.tensor([1, 2]),
        "prompts": ["a", "b"],
        "classes": [3, 5],
        "batch_size": 2,
    }
    small = shrink({"images": torch.rand(2, 3, 32, 32), **rest}, 0.5, [])
    assert small.pop("images").shape == (2, 3, 16, 16)
    assert all(small[key] is value or small[key] == value for key, value in rest.items())


@pytest.mark.parametrize(
    "batch",
    [
        {"input_ids": torch.ones(2, 16, dtype=torch.long), "attention_mask": torch.ones(2, 1, 16, 16)},
        (torch.ones(2, 16, dtype=torch.long), torch.zeros(2, 1, 16, 16)),
        torch.randn(2, 16, 64),
        {"images": torch.rand(2, 32, 32, 3)},
        [],
    ],
)
def test_batches_without_images(batch):
    with pytest.raises(CannotShrink, match="no channels-first image"):
        shrink(batch, 0.5, [nn.Embedding(4, 4)])


@pytest.mark.parametrize(
    "extra",
    [
        {"boxes": torch.rand(2, 4)},
        {"targets": [{"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}] * 2},
        {"keypoints": torch.rand(2, 34)},
        {"original_sizes": [(512, 512), (640, 480)]},
        {"added_cond_kwargs": {"time_ids": torch.ones(2, 6)}},
        {"cropTopLefts": [[0, 0], [0, 0]]},
        {"height": 64},
        {"flow": torch.rand(2, 2, 64, 64)},
        {"depth": np.zeros((2, 64, 64))},
        torch.tensor([[3.0, 4, 20, 30], [1, 2, 9, 9]]),
        torch.rand(2, 17, 3),
        [torch.rand(3, 4) * 64, torch.rand(1, 4) * 64],
        [(512, 512), (640, 480)],
        [torch.tensor([64, 64]), torch.tensor([64, 64])],
        (64, 64),
        torch.zeros(2, 1, 50, 70, dtype=torch.long),
    ],
)
def test_what_cannot_follow_is_refused(extra):
    with pytest.raises(CannotShrink, match="pass resize="):
        shrink((torch.rand(2, 3, 64, 64), extra), 0.5, [])


def test_lists_of_samples_dataclasses_and_time_major_video():
    @dataclass
    class Batch:
        images: list
        masks: list

    sizes = [(32, 48), (40, 40)]
    batch = Batch([torch.rand(3, *size) for size in sizes], [torch.randint(5, size) for size in sizes])
    small = shrink(batch, 0.5, [])
    assert [t.shape for t in small.images + small.masks] == [(3, 16, 24), (3, 20, 20), (16, 24), (20, 20)]
    assert batch.images[0].shape == (3, 32, 48)
    assert shrink(torch.rand(6, 2, 3, 32, 32), 0.5, [], batch_dim=1).shape == (6, 2, 3, 16, 16)


def test_it_takes_little_memory_and_no_random_numbers():
    video = torch.randint(256, (4, 3, 16, 64, 64), dtype=torch.uint8)
    before = torch.get_rng_state()
    with limit_memory(int(1.5 * video.nbytes)):
        assert shrink(video, 0.5, []).shape == (4, 3, 16, 32, 32)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_bad_scale_is_named():
    with pytest.raises(ValueError, match="scale must be"):
        shrink(torch.rand(1, 3, 8, 8), 2, [])


def test_three_frames_of_latents_are_not_a_colour_video():
    latents = torch.rand(1, 4, 3, 16, 16)
    assert torch.equal(shrink(latents, 0.5, [unet()]), latents[..., 4:12, 4:12])


def test_fake_tensors():
    with FakeTensorMode():
        images, maps, _ = shrink((torch.rand(2, 3, 64, 64), torch.rand(2, 64, 64), torch.ones(2)), 0.5, [])
    assert (images.shape, maps.shape) == ((2, 3, 32, 32), (2, 32, 32))
