"""Molecular dynamics of a periodic Lennard-Jones fluid, near the triple point of argon.

Every step searches for neighbours, sums their energies with `propagate`, and gets the forces from
autograd. With a capacity the search never waits for the GPU, so the whole step is one CUDA graph.
Lengths are in sigma and energies in epsilon, and an atom's mass is 1.
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import baracuda_torch as bt

DENSITY = 0.8442
START_TEMPERATURE = 1.44  # Melting the crystal takes about half of it.
CUTOFF = 2.5
TIME_STEP = 0.004
EDGES_PER_ATOM = 64  # The mean is 55.
STEPS_PER_SAMPLE = 10
PLOTTED_RADIUS = 4.0
BINS = 100


def pair_energy(squared: Tensor) -> Tensor:
    """Half a pair's energy, since each end has an edge. It is shifted to be 0 at the cutoff."""
    return 2 * (squared**-6 - squared**-3 - (CUTOFF**-12 - CUTOFF**-6))


def edge_energy(vector: Tensor) -> Tensor:
    squared = vector.square().sum(-1)
    return pair_energy(torch.where(squared > 0, squared, CUTOFF**2))  # Padding has length 0.


class Fluid:
    """Atoms that start as a face-centred crystal of `cells` cubes a side."""

    def __init__(self, cells: int, device: str) -> None:
        spacing = (4 / DENSITY) ** (1 / 3)
        corners = torch.cartesian_prod(*[torch.arange(cells)] * 3).unsqueeze(1)
        faces = torch.tensor([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2
        self.positions = ((corners + faces) * spacing).flatten(0, 1).to(device)
        self.cell = torch.eye(3, device=device) * cells * spacing
        velocities = torch.randn_like(self.positions) * START_TEMPERATURE**0.5
        self.velocities = velocities - velocities.mean(0)
        self.potential, self.forces = self.potential_and_forces()

    def potential_and_forces(self) -> tuple[Tensor, Tensor]:
        positions = self.positions.detach().requires_grad_()
        capacity = EDGES_PER_ATOM * len(positions)
        found = bt.radius_neighbors(positions, CUTOFF, cell=self.cell, capacity=capacity)
        vectors = found.vectors(positions, self.cell)
        potential = bt.propagate(edge_energy, found.graph, vector=vectors, must_fuse=True).sum()
        return potential.detach(), -torch.autograd.grad(potential, positions)[0]

    def step(self) -> None:
        """Velocity Verlet, in place. Atoms may leave the cell: the search wraps them."""
        self.velocities += self.forces * (TIME_STEP / 2)
        self.positions += self.velocities * TIME_STEP
        potential, forces = self.potential_and_forces()
        self.potential.copy_(potential)
        self.forces.copy_(forces)
        self.velocities += self.forces * (TIME_STEP / 2)

    def energy_per_atom(self) -> Tensor:
        return (self.potential + self.velocities.square().sum() / 2) / len(self.positions)

    def radial_distribution(self) -> Tensor:
        """The density at each distance from an atom, over the mean density."""
        found = bt.radius_neighbors(self.positions, PLOTTED_RADIUS, cell=self.cell)
        distances = found.vectors(self.positions, self.cell).norm(dim=1)
        counts = distances.histc(BINS, 0, PLOTTED_RADIUS).cpu()
        shells = (4 / 3 * math.pi * torch.linspace(0, PLOTTED_RADIUS, BINS + 1) ** 3).diff()
        return counts / (shells * DENSITY * len(self.positions))


def captured(step: Callable[[], None]) -> Callable[[], None]:
    step()  # Loads the kernels, which a capture cannot do.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def save_plot(radii: Tensor, distribution: Tensor, drift: Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(radii, distribution)
    left.set(title="Radial distribution", xlabel="distance", ylabel="g(r)")
    right.plot(torch.arange(len(drift)) * STEPS_PER_SAMPLE * TIME_STEP, drift)
    right.set(title="Energy drift", xlabel="time", ylabel="change in energy per atom")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cells", type=int, default=6, help="there are 4 * cells^3 atoms")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--output", type=Path, default=Path("lennard_jones.png"))
    options = parser.parse_args()
    torch.manual_seed(0)

    fluid = Fluid(options.cells, options.device)
    step = captured(fluid.step) if fluid.positions.is_cuda else fluid.step
    samples = max(options.steps // STEPS_PER_SAMPLE, 1)
    energies, distributions, seconds = [fluid.energy_per_atom().item()], [], 0.0
    for sample in range(samples):
        began = time.perf_counter()
        for _ in range(STEPS_PER_SAMPLE):
            step()
        energies.append(fluid.energy_per_atom().item())
        seconds += time.perf_counter() - began
        if sample >= samples // 2:  # By now the crystal has melted.
            distributions.append(fluid.radial_distribution())

    radii = (torch.arange(BINS) + 0.5) * PLOTTED_RADIUS / BINS
    distribution, drift = torch.stack(distributions).mean(0), torch.tensor(energies) - energies[0]
    milliseconds = 1e3 * seconds / (samples * STEPS_PER_SAMPLE)
    print(f"{len(fluid.positions)} atoms, {milliseconds:.2f} ms a step")
    print(f"energy per atom {energies[0]:.4f}, largest drift {drift.abs().max():.5f}")
    print(f"first peak of g(r): {distribution.max():.2f} at {radii[distribution.argmax()]:.2f}")
    save_plot(radii, distribution, drift, options.output)
    print(f"saved {options.output}")


if __name__ == "__main__":
    main()
