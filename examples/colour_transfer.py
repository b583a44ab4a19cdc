"""Swaps the colours of two photographs, by gradient descent through msort.

A small network maps colours to colours. Its loss is the sliced Wasserstein distance: project both
sets of pixels onto random directions, sort each projection, and compare them rank by rank.

The photographs ship with scikit-learn, under CC BY 2.0 (https://creativecommons.org/licenses/by/2.0/):
china.jpg is from https://www.flickr.com/photos/danielbuechele/ and flower.jpg from
https://www.flickr.com/photos/vultilion/. The saved picture shows them scaled and recoloured.
"""

import argparse
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import Tensor, nn

import baracuda_torch as bt

PIXELS_PER_STEP = 4096
DIRECTIONS = 32
HIDDEN = 32
PICTURE_WIDTH = 800


def sliced_wasserstein(first: Tensor, second: Tensor) -> Tensor:
    """The squared distance between two sets of equally many colours, each [pixels, 3]."""
    directions = nn.functional.normalize(torch.randn(DIRECTIONS, 3, device=first.device))
    gaps = bt.msort(directions @ first.T).values - bt.msort(directions @ second.T).values
    return gaps.square().mean()


def sample_pixels(image: Tensor) -> Tensor:
    pixels = image.view(-1, 3)
    return pixels[torch.randint(len(pixels), (PIXELS_PER_STEP,), device=image.device)]


def recolour(image: Tensor, palette: Tensor, steps: int) -> Tensor:
    """`image` with the colours of `palette`. Both are [height, width, 3], from 0 to 1."""
    shift = nn.Sequential(nn.Linear(3, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, 3)).to(image.device)
    for parameter in shift[-1].parameters():
        nn.init.zeros_(parameter)  # the map starts as the identity

    def apply(colours: Tensor) -> Tensor:
        return colours + shift(8 * (colours - 0.5))

    optimizer = torch.optim.Adam(shift.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        sliced_wasserstein(apply(sample_pixels(image)), sample_pixels(palette)).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return apply(image).clamp(0, 1)


def save_picture(rows: list[Tensor], path: Path) -> None:
    picture = Image.fromarray((255 * torch.cat(rows)).round().byte().cpu().numpy())
    picture.thumbnail((PICTURE_WIDTH, picture.height))
    picture.save(path, quality=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", type=Path, default=Path("colour_transfer.jpg"))
    options = parser.parse_args()
    torch.manual_seed(0)

    names = ["china.jpg", "flower.jpg"]
    images = [torch.tensor(load_sample_image(name), device=options.device) / 255 for name in names]
    rows = []
    for name, image, palette in zip(names, images, reversed(images)):
        result = recolour(image, palette, options.steps)
        before, after = (
            sliced_wasserstein(sample_pixels(x), sample_pixels(palette)) for x in (image, result)
        )
        print(f"{name}: distance to the other's colours {before:.5f} -> {after:.5f}")
        rows.append(torch.cat([image, result], dim=1))
    save_picture(rows, options.output)
    print(f"saved {options.output}: before on the left, after on the right")


if __name__ == "__main__":
    main()
