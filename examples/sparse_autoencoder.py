"""Learns strokes from handwritten digits, with a top-k sparse autoencoder.

Each image is rebuilt from the few latents that respond to it most. `topk` picks them, `quantile`
summarises the errors, and `segment_median` gives the error of a typical image of each digit.

The images ship with scikit-learn. They are the test set of "Optical Recognition of Handwritten
Digits" (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0).
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import baracuda_torch as bt

LATENTS = 256
ACTIVE = 8
BATCH = 256
HELD_OUT = 400


class SparseAutoencoder(nn.Module):
    def __init__(self, pixels: int) -> None:
        super().__init__()
        self.encoder = nn.Linear(pixels, LATENTS)
        self.strokes = nn.Parameter(self.encoder.weight.detach().clone())

    def forward(self, images: Tensor) -> Tensor:
        strengths, chosen = bt.topk(self.encoder(images), ACTIVE)
        strokes = bt.index_select(self.strokes, 0, chosen.flatten()).unflatten(0, chosen.shape)
        return (strengths.unsqueeze(-1) * strokes).sum(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    torch.manual_seed(0)

    images, digits = (torch.tensor(a, device=options.device) for a in load_digits(return_X_y=True))
    images = images.float() / 16
    images -= images[HELD_OUT:].mean(0)
    test, train = images[:HELD_OUT], images[HELD_OUT:]

    model = SparseAutoencoder(images.shape[1]).to(options.device)
    optimiser = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(options.steps):
        batch = train[torch.randint(len(train), (BATCH,), device=options.device)]
        optimiser.zero_grad()
        nn.functional.mse_loss(model(batch), batch).backward()
        optimiser.step()

    with torch.no_grad():
        unexplained = (model(test) - test).square().sum(1) / test.square().sum(1)
    for digit, share in enumerate(bt.segment_median(unexplained, digits[:HELD_OUT], 10).tolist()):
        print(f"a typical {digit}: {share:.0%} of its variance is lost")
    worst = bt.quantile(unexplained, 0.9)
    print(f"with {ACTIVE} of {LATENTS} latents, 9 in 10 unseen images lose under {worst:.0%}")


if __name__ == "__main__":
    main()
