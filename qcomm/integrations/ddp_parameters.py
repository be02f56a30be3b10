"""What the DDP hook knows of a model's parameters: their names and their segments."""

import functools
import gc
from collections.abc import Mapping, Sequence, Set

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from qcomm import _torch
from qcomm.training.layout import Segment
from qcomm.training.placement import Placement, check_same, check_same_model
from qcomm.training.policy import FP32, OFF, Policy, Spellings, spellings


def find_model(state: object, parameter: Tensor | None) -> DistributedDataParallel | None:
    """The model of a hook that was registered by hand. DDP tells a hook nothing about it.

    That is one that holds `parameter`, if given. Another hook may wrap ours, so if none of those
    holds `state`, they will do if they all have the same process group.
    """
    model = _search(state, parameter)
    if model is None and parameter is not None and gc.get_freeze_count():  # which hides objects
        gc.collect()  # or freezing again would keep garbage for good
        gc.unfreeze()
        try:
            model = _search(state, parameter)
        finally:
            gc.freeze()
    return model


def _search(state: object, parameter: Tensor | None) -> DistributedDataParallel | None:
    # `isinstance` would run code of every object's and every class's own.
    is_model = functools.partial(type.__subclasscheck__, DistributedDataParallel)
    models = [each for each in gc.get_objects() if is_model(type(each))]
    models = [model for model in models if _torch.ddp.hook_states(model)]
    if parameter is not None:
        models = [model for model in models if any(p is parameter for p in model.parameters())]
    for model in models:
        if any(each is state for each in _torch.ddp.hook_states(model)):
            return model
    is_clear = parameter is not None and len({model.process_group for model in models}) == 1
    return models[0] if is_clear else None


class Parameters:
    """Without a model, they are "#0", "#1", ... in the order in which they first arrive.

    States of version 1 from a hook that was registered by hand know them only so.
    """

    def __init__(self) -> None:
        self.placements: dict[str, Placement] = {}
        self.awaited: dict[str, Placement] = {}  # loaded, and not yet matched with a parameter
        self._matching = False  # whether each that arrives must be among those
        self._names: dict[Tensor, str] = {}  # from the model
        self._spellings: dict[Tensor, Spellings] = {}
        self._segments: dict[Tensor, Segment] = {}  # in the order of arrival, and in fp32
        self._policy = OFF  # of the next field
        self._buckets: dict[tuple[int, ...], list[Segment]] = {}  # by their parameters' ids

    def learn(self, model: DistributedDataParallel) -> None:
        """If a state goes on to serve other parameters, the earlier ones keep their names."""
        names = _torch.modules.named_parameters(model.module)
        new: dict[Tensor, str] = {p: name for name, p in names if name not in self.placements}
        self._names |= new
        self._spellings, self._buckets = {**spellings(model.module, "module.")}, {}
        self.placements |= {name: _placement(parameter) for parameter, name in new.items()}
        if self.awaited:
            self.accept(self.awaited)

    def check_matches(self, policy: Policy) -> None:
        if policy.overrides and not self._spellings:
            raise ValueError(
                "overrides needs the parameters' names, but qcomm cannot find the model that this "
                "HookState serves; use compress_ddp"
            )
        policy.check_matches(self._spellings)

    def accept(self, saved: Mapping[str, Placement]) -> dict[str, str]:
        """Check a loaded state's parameters, or await them. Returns the names for its numbers."""
        if self._names and saved and not any(name.startswith("#") for name in saved):
            check_same_model(saved, self.placements)
            self.awaited, self._matching = {}, False
            return {}
        awaited, names = dict(saved), {}
        for index, segment in enumerate(self._segments.values()):
            if saved:
                names[self._match(awaited, f"#{index}", segment.name)] = segment.name
        self.awaited = {name: each for name, each in awaited.items() if name not in self.placements}
        self._matching = bool(saved)
        return names

    def segments(
        self, parameters: Sequence[Tensor], policy: Policy, packed: bool
    ) -> tuple[list[Segment], dict[str, str]]:
        """A bucket's segments, and the names for any numbers that were awaited."""
        if policy != self._policy:
            self._policy, self._buckets = policy, {}
        key = tuple(map(id, parameters))
        if key in self._buckets:
            return self._buckets[key], {}
        names = {}
        for parameter in parameters:
            if parameter not in self._segments:
                number = f"#{len(self._segments)}"
                name = self._names.get(parameter, number)
                self.placements.setdefault(name, _placement(parameter))
                if self._matching:
                    names[self._match(self.awaited, number, name)] = name
                like = bucket_layout(parameter, packed)
                self._segments[parameter] = Segment.of(name, like, FP32, FP32)
        self._buckets[key] = [
            self._segments[p].in_formats(*policy.gradient_formats(self._spellings.get(p, ())))
            for p in parameters
        ]
        return self._buckets[key], names

    def arrived(self) -> Set[Tensor]:
        return self._segments.keys()

    def check_all_arrived(self) -> None:
        for name, saved in self.awaited.items():
            check_same(name, saved, None)
        self._matching = False

    def _match(self, awaited: dict[str, Placement], number: str, name: str) -> str:
        key = number if number in awaited else name
        check_same(name, awaited.pop(key, None), self.placements[name])
        return key


def bucket_layout(parameter: Tensor, packed: bool) -> Tensor:
    """A meta tensor of real numbers, with the strides that the gradient has in its bucket.

    Those are the parameter's own, unless it has gaps or the bucket is `packed` in row-major order.
    """
    like = torch.empty_like(parameter, device="meta")
    if packed or like.stride() != parameter.stride():
        like = like.contiguous()
    return torch.view_as_real(like) if like.is_complex() else like


def _placement(parameter: Tensor) -> Placement:
    return Placement.whole(parameter.shape, parameter.is_complex())
