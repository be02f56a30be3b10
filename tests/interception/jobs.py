"""Ways to start a collective as backward does, or as a named layer does."""

import contextlib
import warnings

import torch
from torch import nn

import qcomm
from qcomm.interception import layers

N = 16384
MOVES = ("all_gather", "all_to_all")
COPIES = (*MOVES, "broadcast", "gather", "scatter")


def in_backward(function):
    """What `function` returns when a backward pass calls it."""
    results, x = [], torch.ones((), requires_grad=True)
    (y := x + 1).register_hook(lambda _: results.append(function()))
    y.backward()
    return results[0]


class Layer(nn.Module):
    """`layer(x, function)` is `function()`, in a layer whose input is `x`."""

    def forward(self, x, function):
        return function()


LAYER = Layer()


@contextlib.contextmanager
def in_layer(x):
    """As if the block were the function of `LAYER(x, function)`."""
    layers.before_layer(LAYER, (x,), {})
    try:
        yield
    finally:
        layers.after_layer(LAYER, (x,), None)


def everything(format="int8", group=None, **options):
    return qcomm.compress(format, group, layers=LAYER, also=MOVES, **options)


@contextlib.contextmanager
def compressing_nothing(region):
    """Enter a region, which must then say that it compressed nothing. Gives what it says."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with region:
            yield said
    said += [str(each.message) for each in caught if "compressed nothing" in str(each.message)]
    assert len(said) == 1
