"""A program's text: what it looks like, and what is refused."""

import copy
import pickle
import random

import pytest
import torch
from support.formulas import EDGE, SHARED, SOURCE, TARGET, Problem
from torch import float32

import baracuda_torch as bt
from baracuda_torch._messages.program import Program, Result, read_program
from baracuda_torch._messages.steps import apply
from baracuda_torch._messages.terms import number, operand
from baracuda_torch._ops.formula import Formula

# Exported programs hold texts like this one, so version 1 must keep its meaning.
TEXT = "1 float32 source edge | add 0 1 number 4611686018427387904 mul 2 3 | 4 target sum float32 *"
TERM = (operand(0) + operand(1)) * 2


def run(text, device):
    edges = Problem(torch.tensor([[0, 1], [1, 1]]), 2, 2, device).edges
    x = torch.tensor([1.0, 2.0], device=device)
    return torch.ops.baracuda._formula(x, x * 10, *[None] * 10, *edges, [], text)


def test_the_text_of_version_1(device):
    program = Program(float32, (SOURCE, EDGE), (Result(TERM, TARGET, float32),))
    assert program.text() == TEXT
    assert read_program(TEXT) == program
    assert run(TEXT, device).tolist() == [0, 66]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1 float32", "2 float32", "format version 1, got 2"),
        (TEXT, "", "a format version, got ''"),
        ("add", "launch", "a step, got 'launch'"),
        ("add 0 1", "elu 0 1", "a number as the step.s setting, got .1."),
        ("add 0 1", "add 0 2", "an earlier value, got '2'"),
        ("add 0 1", "add -1 1", "an earlier value, got '-1'"),
        ("| 4", "| 5", "an earlier value, got '5'"),
        ("target", "source", "a result at the target, the edge or shared, got 'source'"),
        ("target sum", "edge max", "a sum, got 'max'"),
        ("sum float32 *", "max float32 .1", "an extremum of whole rows, got '.1'"),
        ("*", ".x", "a row's dims, got '.x'"),
        ("*", "* 4 edge sum float32 *", "must have 1 results, got 2"),
        ("source", "source source", "takes 3 operands, got None for operand 2"),
        ("source", "source " * 12 + "edge", "at most 12 operands"),
        ("add 0 1", "neg 0 " * 127 + "add 0 1", "at most 128 values"),
        ("add 0 1", "neg 0 " * 20 + " ".join(f"neg {i}" for i in range(2, 22)), "at most 20"),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_text_is_refused(old, new, message, device):
    with pytest.raises(RuntimeError, match=f"baracuda.propagate: .*{message}"):
        run(TEXT.replace(old, new), device)


def test_a_damaged_text_is_refused_or_means_something(device):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        words = TEXT.split()
        words[rng.randrange(len(words))] = rng.choice([*words, "", "99", "where", ".k1", "shared"])
        text = " ".join(words)
        try:
            out = run(text, device)
        except RuntimeError as error:
            refused += str(error).startswith("baracuda.propagate: ")
        else:
            assert out.dtype == read_program(text).results[0].dtype
    assert 200 < refused < 300


def test_equal_terms_are_one_object():
    assert (operand(0) + operand(1)) * 2 is TERM is copy.deepcopy(TERM)
    assert pickle.loads(pickle.dumps(TERM)) is TERM
    assert number(float("nan")) is number(float("nan"))
    assert number(0.0) is not number(-0.0)


def test_bad_formulas_are_refused_when_built():
    with pytest.raises(bt.UnsupportedError, match="step.*got 'cumsum'"):
        apply("cumsum", TERM)
    with pytest.raises(bt.UnsupportedError, match="settings of pow must be numbers"):
        apply("pow", TERM, TERM)
    with pytest.raises(bt.InvalidProblemError, match="add takes 2 arguments, got 1"):
        apply("add", TERM)
    with pytest.raises(bt.InvalidProblemError, match="below 1, got 1"):
        Formula(TERM, [SOURCE], TARGET, dtype=float32)
    with pytest.raises(bt.InvalidProblemError, match="must be a sum, got 'max'"):
        Formula(TERM, [SOURCE, EDGE], SHARED, "max", dtype=float32)
