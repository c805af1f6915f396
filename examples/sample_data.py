"""Real text and photographs that come with Python and scikit-learn, so that the examples download no data set."""

import random
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from PIL import Image, ImageOps

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".webp"}


def paragraphs(path=None):
    """The paragraphs of a text file, or of Python's language reference, in a fixed random order."""
    text = Path(path).read_text(encoding="utf-8") if path else "\n\n".join(topics.values())
    found = [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]
    found = sorted({paragraph for paragraph in found if len(paragraph) > 80 and "=====" not in paragraph})
    if not found:
        raise SystemExit(f"{path} has no paragraph of over 80 characters. Blank lines separate paragraphs.")
    random.Random(0).shuffle(found)
    return found


class Pictures(torch.utils.data.Dataset):
    """Square images in [-1, 1] with captions: a folder's, or else crops of scikit-learn's two photographs.

    The caption of `cat.jpg` is the text in `cat.txt`, or its name if there is no such file.
    """

    def __init__(self, folder, size):
        self.size = size
        self.items = self._files(Path(folder)) if folder else self._crops()

    @staticmethod
    def _files(folder):
        items = []
        for path in sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES):
            text = path.with_suffix(".txt")
            caption = text.read_text(encoding="utf-8").strip() if text.exists() else path.stem.replace("_", " ")
            items.append((path, caption))
        if not items:
            raise SystemExit(f"{folder} has no images ({', '.join(sorted(SUFFIXES))}).")
        return items

    @staticmethod
    def _crops():
        from sklearn.datasets import load_sample_image

        items = []
        for name, caption in [("china.jpg", "a pagoda by a lake"), ("flower.jpg", "an orange flower")]:
            photo = load_sample_image(name)
            for top in range(0, 160, 20):
                items += [(photo[top : top + 256, left : left + 256], caption) for left in range(0, 384, 24)]
        return items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        source, caption = self.items[index]
        image = ImageOps.exif_transpose(Image.open(source)) if isinstance(source, Path) else Image.fromarray(source)
        pixels = np.array(ImageOps.fit(image.convert("RGB"), (self.size, self.size)))
        return {"pixel_values": torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1, "caption": caption}


def endless(loader):
    while True:
        yield from loader
