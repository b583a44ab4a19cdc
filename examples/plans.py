"""Routes tokens to experts with plans: every buffer is made once, and a step allocates nothing.

On a GPU the step is captured in a CUDA graph and replayed on new data. On the CPU it is called.
"""

import argparse
from collections.abc import Callable

import torch

import baracuda_torch as bt

TOKENS, EXPERTS, WIDTH = 4096, 16, 64


class Router:
    """Sends each token to its best expert. Write `scores` and `tokens`, then call `step`."""

    def __init__(self, device: str) -> None:
        dtype = torch.float32
        choice = {"device": device, "preference": bt.PlanPreference(deterministic=True)}
        self.rank = bt.MsortPlan.select(
            bt.MsortDescriptor(batch=TOKENS, row_len=EXPERTS, descending=True, dtype=dtype),
            **choice,
        )
        self.average = bt.UnsortedSegmentMeanPlan.select(
            bt.UnsortedSegmentMeanDescriptor(
                num_inputs=TOKENS, embedding_dim=WIDTH, num_segments=EXPERTS, dtype=dtype
            ),
            **choice,
        )
        self.clear = bt.FillPlan.select(
            bt.FillDescriptor(numel=EXPERTS**2, value=0, dtype=dtype), **choice
        )
        self.total = bt.IndexAddPlan.select(
            bt.IndexAddDescriptor(
                src_shape=(TOKENS, EXPERTS), add_dim=0, dst_dim_size=EXPERTS, dtype=dtype
            ),
            **choice,
        )
        self.plans = [self.rank, self.average, self.clear, self.total]

        with torch.device(device):
            self.scores = torch.zeros(TOKENS, EXPERTS)
            self.tokens = torch.zeros(TOKENS, WIDTH)
            self.ranked_scores = torch.empty(TOKENS, EXPERTS)
            self.ranking = torch.empty(TOKENS, EXPERTS, dtype=torch.int32)
            self.best = torch.empty(TOKENS, dtype=torch.int32)
            self.mean_token = torch.empty(EXPERTS, WIDTH)
            self.total_scores = torch.empty(EXPERTS, EXPERTS)
            # The plans run one after another, so they can share the largest workspace.
            workspace_size = max(plan.workspace_size for plan in self.plans)
            self.workspace = torch.empty(workspace_size, dtype=torch.uint8)

    def step(self) -> None:
        """For each expert: the mean of its tokens, and the sum of their scores."""
        self.rank.run(self.scores, self.ranked_scores, self.ranking, workspace=self.workspace)
        self.best.copy_(self.ranking[:, 0])
        self.average.run(self.tokens, self.best, self.mean_token, workspace=self.workspace)
        self.clear.run(self.total_scores.view(-1), workspace=self.workspace)
        self.total.run(self.scores, self.best, self.total_scores, workspace=self.workspace)


def capture(step: Callable[[], None]) -> Callable[[], None]:
    step()  # loads the kernels, which is best done outside a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def check(router: Router) -> None:
    """Compares the last step with plain PyTorch in float64."""
    member = torch.nn.functional.one_hot(router.scores.argmax(1), EXPERTS).T.double()
    mean_token = member @ router.tokens.double() / member.sum(1, keepdim=True)
    torch.testing.assert_close(router.mean_token, mean_token.float())
    torch.testing.assert_close(router.total_scores, (member @ router.scores.double()).float())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(0)

    router = Router(options.device)
    for plan in router.plans:
        print(plan)
    on_gpu = router.scores.is_cuda
    step = capture(router.step) if on_gpu else router.step
    for batch in range(3):
        router.scores.copy_(torch.randn(TOKENS, EXPERTS).softmax(1))
        router.tokens.normal_()
        step()
        check(router)
        print(f"batch {batch}: the busiest expert has {router.best.bincount().max().item()} tokens")
    print(f"every {'graph replay' if on_gpu else 'step'} matched PyTorch")


if __name__ == "__main__":
    main()
