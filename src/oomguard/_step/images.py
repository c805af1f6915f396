"""Make the images in a batch smaller, along with everything that has to stay aligned with them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from oomguard._internals.storage import faking
from oomguard._step.tree import Path, flatten

Size = tuple[int, int]

_SMALLEST_SIDE = 8  # of a picture that nothing names as one
_MOST_CHANNELS = 4


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IMAGE = _words("image img pixel video frame picture photo rgb")
_LATENT = _words("latent z moment")
_LABEL = _words("label seg segmentation semantic instance annotation trimap")
_MASK = _words("mask")
_TEXT = _words("attention attn token text prompt caption embed embedding hidden encoder logit audio mel spectrogram")
_GEOMETRY = _words(
    "box boxe bbox bboxe keypoint kpt kp landmark joint point polygon roi coord coordinate area flow disparity "
    "intrinsic homography size shape crop height width resolution thw hw rope rotary"
)
_POSITION_IDS = ("time", "img", "image", "latent")  # as in SDXL's time_ids and Flux's img_ids


class CannotShrink(Exception):
    """The batch has no image, or holds something that can't change with it."""


@dataclass(frozen=True)
class _Item:
    """A tensor of the batch, with what its path says about it."""

    index: int
    tensor: torch.Tensor
    name: str
    words: frozenset[str]
    batched: bool  # False for one sample's own tensor, in a list

    @property
    def size(self) -> Size:
        return self.tensor.shape[-2], self.tensor.shape[-1]

    @property
    def rank(self) -> int:
        """Its number of dimensions as a batch."""
        return self.tensor.dim() + (not self.batched)

    @property
    def channels(self) -> tuple[int, ...]:
        """The sizes that may be its channel count: video has them before or after time."""
        return tuple(self.tensor.shape[-2 - (self.rank - 3) : -2]) if self.rank > 3 else ()


def shrink(batch: Any, scale: float, models: Sequence[nn.Module], batch_dim: int = 0) -> Any:
    """The batch with its pictures' sides at about `scale` of their length, in sizes that `models` accept."""
    if not 0 < scale <= 1:
        raise ValueError(f"scale must be above 0 and at most 1, not {scale!r}")
    leaves, paths, rebuild = flatten(batch)
    items = [_item(i, leaf, paths[i]) for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    needs = _Needs(models)
    pictures = [item for item in items if _is_picture(item, needs, batch_dim)]
    if not pictures:
        raise CannotShrink("the batch holds no channels-first image or video")
    spatial = [item for item in items if any(item is p or _follows(item, p, batch_dim) for p in pictures)]
    _check_the_rest(leaves, paths, {item.index for item in spatial}, pictures)
    if scale == 1:
        return batch

    latents = {item.index for item in spatial if needs.is_latent(item)}
    for family in _families(spatial):
        shares = _shares(family, latents, needs, scale)
        crop = any(item.index in latents for item in family)
        for item in family:
            size = int(item.size[0] * shares[0].kept), int(item.size[1] * shares[1].kept)
            if crop:  # interpolated latents are nothing that the VAE would have made
                top, left = int(item.size[0] * shares[0].offset), int(item.size[1] * shares[1].offset)
                leaves[item.index] = item.tensor[..., top : top + size[0], left : left + size[1]].contiguous()
            else:
                leaves[item.index] = _resized(item, size)
    return rebuild(leaves)


def _name_of(path: Path) -> str:
    return ".".join(map(str, path)) or "the batch"


def _words_of(path: Path) -> frozenset[str]:
    """The words of the innermost name, singular: `{"original", "size"}` for `originalSizes`."""
    name = next((key for key in reversed(path) if isinstance(key, str)), "")
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return frozenset(word.removesuffix("s") for word in words)


def _item(index: int, tensor: torch.Tensor, path: Path) -> _Item:
    # A batch's fields may be a plain tuple, so it takes a second level to make a list of samples.
    in_list = any(isinstance(key, int) for key in path[1:])
    one_sample = in_list and tensor.dim() == 3 and tensor.shape[0] <= _MOST_CHANNELS
    return _Item(index, tensor, _name_of(path), _words_of(path), batched=not one_sample)


def _has_plane(item: _Item, batch_dim: int) -> bool:
    tensor = item.tensor
    return tensor.layout == torch.strided and tensor.numel() > 0 and batch_dim % max(item.rank, 1) < item.rank - 2


def _is_picture(item: _Item, needs: _Needs, batch_dim: int) -> bool:
    if item.rank not in (4, 5) or not _has_plane(item, batch_dim) or item.words & (_TEXT | _GEOMETRY) - {"crop"}:
        return False
    if item.words & (_LABEL | _MASK) and not item.words & _LATENT:
        return False
    if not (item.tensor.is_floating_point() or item.tensor.dtype == torch.uint8):
        return False
    if item.words & _LATENT:
        return min(item.size) > 1
    plausible = any(n <= _MOST_CHANNELS or n in needs.channels for n in item.channels)
    if item.words & _IMAGE:
        return min(item.size) > _MOST_CHANNELS
    # An unnamed (B, 1, T, T) is an additive attention mask, unless the model looks at pictures.
    return plausible and min(item.size) >= _SMALLEST_SIDE and not needs.blind


def _same_view(a: Size, b: Size) -> bool:
    """Whether two sizes can be the same picture, one a whole number of times finer than the other."""
    (small_h, small_w), (large_h, large_w) = sorted((a, b))
    return large_h % small_h == 0 and large_h * small_w == large_w * small_h


def _follows(item: _Item, picture: _Item, batch_dim: int) -> bool:
    """Masks, label maps, control images and noise, at the picture's scale or another."""
    if item.words & (_TEXT | _GEOMETRY) or item.tensor.dim() < 2 or item.tensor.layout != torch.strided:
        return False
    if not item.tensor.numel() or min(item.size) < 2 or not _same_view(item.size, picture.size):
        return False
    named = bool(item.words & (_LABEL | _MASK | _IMAGE | {"depth", "target", "y"}))
    if item.tensor.dim() == 2:  # one sample's own map, and not a batch of token ids that happens to match
        return item.size == picture.size and not picture.batched
    if item.size == picture.size:
        return True
    discrete = not item.tensor.is_floating_point()
    return _has_plane(item, batch_dim) and (named or (min(item.size) >= 4 and (item.rank > 3 or discrete)))


def _check_the_rest(leaves: list[Any], paths: list[Path], spatial: set[int], pictures: list[_Item]) -> None:
    """Raise for whatever describes the pictures in coordinates, or may."""
    sides = {side for picture in pictures for side in picture.size}
    numbers: dict[Path, list[float]] = {}
    for index, (leaf, path) in enumerate(zip(leaves, paths, strict=True)):
        if index in spatial or leaf is None or isinstance(leaf, (str, bytes, bool, nn.Module, torch.optim.Optimizer)):
            continue
        words, reason = _words_of(path), None
        outer = frozenset().union(*(_words_of(path[: end + 1]) for end in range(len(path))))
        if _names_geometry(words) or outer & {"box", "boxe", "bbox", "bboxe", "keypoint", "polygon"}:
            reason = "holds coordinates or sizes"
        elif isinstance(leaf, torch.Tensor):
            reason = _tensor_problem(leaf, words, sides)
        elif isinstance(leaf, (int, float)):
            if path and isinstance(path[-1], int) and not outer & _TEXT:
                numbers.setdefault(path[:-1], []).append(leaf)
        elif len(getattr(leaf, "shape", ())) > 1 or hasattr(leaf, "getpixel") or hasattr(leaf, "latent_dist"):
            reason = f"is a {type(leaf).__name__}, not a tensor"
        elif isinstance(getattr(leaf, "parameters", None), torch.Tensor):
            reason = "is a distribution over latents"
        if reason:
            raise _cannot_follow(path, reason)
    for path, values in numbers.items():
        per_sample = len(path) > 1 and isinstance(path[-1], int)
        if len(values) in (2, 4, 6) and (per_sample or _are_sizes(values, sides)) and not _words_of(path) & _LABEL:
            raise _cannot_follow(path, "looks like coordinates or sizes")


def _cannot_follow(path: Path, reason: str) -> CannotShrink:
    return CannotShrink(f"{_name_of(path)!r} {reason}, which wouldn't follow the images: pass resize= to change both")


def _names_geometry(words: frozenset[str]) -> bool:
    if "id" in words:
        return any(word in words for word in _POSITION_IDS) and words != {"image", "id"}
    return bool(words & _GEOMETRY) and not words & (_TEXT | {"batch", "vocab", "step"})


def _are_sizes(values: Sequence[float], sides: set[int]) -> bool:
    return sum(value in sides or value / 8 in sides for value in values) >= 2  # latents are usually an eighth


def _tensor_problem(tensor: torch.Tensor, words: frozenset[str], sides: set[int]) -> str | None:
    if words & _TEXT or tensor.layout != torch.strided:
        return None
    if tensor.dim() >= 4 or (tensor.dim() == 3 and words & (_MASK | _LATENT | _IMAGE)):
        return "has a layout or a size that doesn't match theirs"
    if tensor.dim() < 1 or "id" in words:
        return None
    if not tensor.numel():
        return "looks like an empty list of boxes" if tensor.shape[-1] == 4 else None
    if tensor.dim() == 1:  # a collated (height, width) is two of these
        values = [] if faking() else tensor.tolist()
        constant = len(values) > 1 and len(set(values)) == 1 and not words & _LABEL
        return "looks like sizes" if constant and max(sides) >= 32 and _are_sizes(values, sides) else None
    width = tensor.shape[-1]
    if width not in (2, 3, 4, 5, 6):
        return None
    if tensor.dim() == 3:
        return "looks like boxes or keypoints"
    rows = tensor.detach().double()
    if _holds((rows == 0) | (rows == 1)) or _holds((rows.sum(-1) - 1).abs() < 1e-2):
        return None  # one-hot, multi-hot or soft labels
    return "looks like boxes, points or sizes" if _holds(rows >= 0) else None


def _families(spatial: list[_Item]) -> list[list[_Item]]:
    """Tensors that show the same picture, and so must keep the same share of their sides."""
    families: list[list[_Item]] = []
    for item in sorted(spatial, key=lambda item: item.size, reverse=True):
        family = next((family for family in families if _same_view(family[0].size, item.size)), None)
        if family is None:
            families.append([item])
        else:
            family.append(item)
    return families


@dataclass(frozen=True)
class _Share:
    """The part of one side that is kept, and where a centred crop of it starts."""

    kept: Fraction
    offset: Fraction


def _shares(family: list[_Item], latents: set[int], needs: _Needs, scale: float) -> tuple[_Share, _Share]:
    cropped = [item for item in family if item.index in latents]
    leader = cropped[0] if cropped else family[0]
    multiple = needs.latent_multiple if cropped else needs.pixel_multiple
    grids, cells = [], []
    for axis in (0, 1):
        # A side is cut into equal cells, each a whole number of every member's pixels and of the model's multiple.
        side = leader.size[axis]
        grids.append(math.gcd(*(item.size[axis] for item in family)))
        cells.append(math.gcd(grids[-1], side // math.gcd(side, multiple)))

    def cost(counts: Size) -> float:
        height, width = counts[0] / cells[0], counts[1] / cells[1]
        return 10 * abs(math.log(height / width)) + abs(math.log(height * width / scale**2)) / 2

    # Never below `scale`, since the caller may have been given that as a limit.
    least = [max(1, math.ceil(count * scale - 1e-9)) for count in cells]
    options = [
        (height, width)
        for height in range(least[0], min(cells[0], least[0] + 3) + 1)
        for width in range(least[1], min(cells[1], least[1] + 3) + 1)
        if (height, width) != tuple(cells) and (cropped or abs(math.log(height * cells[1] / (width * cells[0]))) < 0.1)
    ]
    if not options:
        height, width = leader.size
        raise CannotShrink(
            f"{leader.name!r} is {height}x{width}, and between that and {scale:g} of it there is no size with the same "
            f"aspect ratio in the multiples of {multiple} that the model needs"
        )
    best = min(options, key=cost)
    kept = [Fraction(best[axis], cells[axis]) for axis in (0, 1)]
    offsets = [Fraction(int(grids[axis] * (1 - kept[axis])) // 2, grids[axis]) for axis in (0, 1)]
    return _Share(kept[0], offsets[0]), _Share(kept[1], offsets[1])


def _holds(condition: torch.Tensor) -> bool:
    """Whether it is true throughout. Fake tensors have no values to go by."""
    return not faking() and bool(condition.all())


def _is_binary(tensor: torch.Tensor) -> bool:
    low, high = tensor.aminmax()
    return _holds((tensor == low) | (tensor == high))


def _is_discrete(item: _Item) -> bool:
    """Whether blending its values would make ones that mean nothing."""
    tensor = item.tensor.detach()
    if item.words & (_LABEL | _MASK) or not (tensor.is_floating_point() or tensor.dtype == torch.uint8):
        return True
    pieces = [tensor[index] for index in _pieces(tensor)]
    if not (item.words & _IMAGE or 3 in item.channels):  # then whole numbers are classes
        return tensor.dtype == torch.uint8 or all(_holds(piece.frac() == 0) for piece in pieces)
    return all(map(_is_binary, pieces))


def _resized(item: _Item, size: Size) -> torch.Tensor:
    tensor = item.tensor
    if _is_discrete(item):
        rows, columns = (
            (2 * torch.arange(new, device=tensor.device) + 1) * old // (2 * new)
            for old, new in zip(item.size, size, strict=True)
        )
        return tensor[..., rows[:, None], columns]
    layout = torch.contiguous_format
    if tensor.dim() == 4 and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last):
        layout = torch.channels_last
    result = torch.empty((*tensor.shape[:-2], *size), dtype=tensor.dtype, device=tensor.device, memory_format=layout)
    precision = torch.promote_types(tensor.dtype, torch.float32)
    for index in _pieces(tensor):
        small = F.interpolate(tensor[index].to(precision)[None], size, mode="bilinear", antialias=True)[0]
        result[index] = small if tensor.is_floating_point() else small.round()
    return result


def _pieces(tensor: torch.Tensor) -> Iterator[tuple[Any, ...]]:
    """Indices of a few planes at a time, so that the 32-bit working copy stays small."""
    if tensor.dim() == 2:
        yield (None,)
    elif tensor.dim() == 3:
        yield from ((slice(start, start + 4),) for start in range(0, len(tensor), 4))
    else:
        for row in range(len(tensor)):
            yield from ((row, *rest) for rest in _pieces(tensor[row]))


class _Needs:
    """What the models say about their inputs: the multiple that sides must be, and whether they take latents."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.channels: set[int] = set()
        self.latent_channels: set[int] = set()
        self._autoencoder = self._rest = 1
        self._has_autoencoder = False
        for model in models:
            self._read(model)
        modules = [module for model in models for module in model.modules()]
        sees = any(isinstance(module, (nn.Conv2d, nn.Conv3d)) for module in modules) or bool(self.channels)
        self.blind = not sees and any(isinstance(module, nn.Embedding) for module in modules)
        self.latent_multiple = self._rest
        self.pixel_multiple = self._autoencoder * self._rest

    def is_latent(self, item: _Item) -> bool:
        if item.words & _LATENT:
            return True
        if item.words & (_LABEL | _MASK) or not item.tensor.is_floating_point() or not item.channels:
            return False
        colour = 3 in item.channels  # or three frames, which only a model that takes nothing but latents settles
        if not self.latent_channels.isdisjoint(item.channels) and not (colour and self._has_autoencoder):
            return True
        # With no config to ask: the channel counts of common VAEs, and values that no picture has.
        usual = not colour and not {4, 8, 16, 32}.isdisjoint(item.channels) and not item.words & _IMAGE
        return usual and _holds(item.tensor.detach().amin() < -1)

    def _read(self, model: nn.Module) -> None:
        config = getattr(model, "config", None)
        config = getattr(config, "vision_config", None) or config
        levels, patch = _setting(config, "block_out_channels"), _setting(config, "patch_size")
        latent = _setting(config, "latent_channels") or _setting(config, "z_dim")
        inputs = _setting(config, "in_channels") or _setting(config, "num_channels")
        if isinstance(inputs, int):
            self.channels.add(inputs)
        halvings = 2 ** (len(levels) - 1) if levels else 1
        if isinstance(latent, int):
            self._has_autoencoder = True
            self.latent_channels |= {latent, 2 * latent}  # a mean and a variance, where they are cached unsampled
            self.channels |= self.latent_channels
            ratio = _setting(config, "spatial_compression_ratio") or _setting(config, "scale_factor_spatial")
            self._autoencoder = math.lcm(self._autoencoder, ratio or (halvings if levels else _stride_of(model)))
        elif levels or patch:
            self._rest = math.lcm(self._rest, halvings * _last(patch or 1) * _merging(config))
            denoises = _setting(config, "in_channels") is not None
            outputs = _setting(config, "out_channels") or inputs
            if denoises and isinstance(outputs, int) and isinstance(inputs, int) and min(inputs, outputs) > 3:
                self.latent_channels |= {inputs, outputs}
        elif configured := [child for child in model.children() if _holds_config(child)]:
            for child in configured:  # a wrapper, such as DDP or a module that holds a VAE and a UNet
                self._read(child)
        else:
            self._rest = math.lcm(self._rest, _stride_of(model))
            first = next((m for m in model.modules() if isinstance(m, (nn.Conv2d, nn.Conv3d))), None)
            self.channels |= {first.in_channels} if first else set()


def _setting(config: Any, name: str) -> Any:
    return config.get(name) if isinstance(config, dict) else getattr(config, name, None)


def _holds_config(model: nn.Module) -> bool:
    configs = (getattr(module, "config", None) for module in model.modules())
    return any(_setting(c, name) for c in configs for name in ("block_out_channels", "patch_size", "latent_channels"))


def _last(size: Any) -> int:
    """The width's part of a kernel, stride or patch size."""
    return int(size[-1] if isinstance(size, (tuple, list)) else size)


def _merging(config: Any) -> int:
    """Hierarchical transformers, such as Swin, halve the grid of patches between stages."""
    return int(2 ** (len(_setting(config, "depths") or [1]) - 1))


def _stride_of(model: nn.Module) -> int:
    """How many times smaller the model makes a picture, going by its layers."""
    # A UNet may call one pooling layer, or a function, at every level, but it has a layer for each way up.
    ups = [layer for layer in model.modules() if isinstance(layer, (nn.ConvTranspose2d, nn.ConvTranspose3d))]
    return max(_stride_down(model), math.prod(_last(layer.stride) for layer in ups))


def _stride_down(module: nn.Module) -> int:
    if isinstance(module, nn.PixelUnshuffle):
        return module.downscale_factor
    if isinstance(module, (nn.Conv2d, nn.Conv3d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool2d, nn.AvgPool3d)):
        return _last(module.stride)
    strides = {name: _stride_down(child) for name, child in module.named_children()}
    # A residual block strides on both of its branches.
    beside = [strides.pop(name) for name in ("downsample", "shortcut", "skip") if name in strides]
    return max([math.prod(strides.values()), *beside])
