"""What the DDP hook knows of a model's parameters: their names and their segments."""

from collections.abc import Mapping, Sequence, Set

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from qcomm import _torch
from qcomm.training.layout import Segment, bucket_layout
from qcomm.training.placement import Placement, check_same, check_same_model
from qcomm.training.policy import FP32, OFF, Aliases, Policy, aliases


def find_model(state: object, parameter: Tensor | None) -> DistributedDataParallel | None:
    """Return the model of a hook that was registered by hand, since DDP does not tell a hook.

    The model must hold `parameter`, if that is given. If another hook wraps ours, no model is seen
    to hold `state`. Any of the candidates will then do, if they all have the same process group.
    """
    models = _torch.ddp.hooked_models()
    if parameter is not None:
        models = [model for model in models if any(p is parameter for p in model.parameters())]
    for model in models:
        if any(each is state for each in _torch.ddp.hook_states(model)):
            return model
    is_clear = parameter is not None and len({model.process_group for model in models}) == 1
    return models[0] if is_clear else None


class Parameters:
    """Without a model, parameters are named "#0", "#1", ... in the order in which they arrive.

    A state of version 1 from a hook that was registered by hand has only such names.
    """

    def __init__(self) -> None:
        self.placements: dict[str, Placement] = {}
        self.awaited: dict[str, Placement] = {}  # loaded, and not yet matched with a parameter
        self._matching = False  # whether each parameter that arrives must be in `awaited`
        self._names: dict[Tensor, str] = {}  # from the model
        self._aliases: dict[Tensor, Aliases] = {}
        self._segments: dict[Tensor, Segment] = {}  # in the order of arrival, and in fp32
        self._policy = OFF  # the one that gave `_buckets` their formats
        self._buckets: dict[tuple[int, ...], list[Segment]] = {}  # by their parameters' ids

    def learn(self, model: DistributedDataParallel) -> None:
        """Take a model's names. Parameters of an earlier model keep theirs."""
        names = _torch.modules.named_parameters(model.module)
        new: dict[Tensor, str] = {p: name for name, p in names if name not in self.placements}
        self._names |= new
        self._aliases, self._buckets = {**aliases(model.module, "module.")}, {}
        self.placements |= {name: _placement(parameter) for parameter, name in new.items()}
        if self.awaited:
            self.accept(self.awaited)

    def check_matches(self, policy: Policy) -> None:
        if policy.overrides and not self._aliases:
            raise ValueError(
                "overrides needs the parameters' names, but qcomm cannot find the model that this "
                "HookState serves; use compress_ddp"
            )
        policy.check_matches(self._aliases)

    def accept(self, saved: Mapping[str, Placement]) -> dict[str, str]:
        """Check a loaded state's parameters, or await them. Return a name for each "#n" matched."""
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
        self, parameters: Sequence[Tensor], policy: Policy, is_row_major: bool
    ) -> tuple[list[Segment], dict[str, str]]:
        """Return a bucket's segments, and a name for each awaited "#n" that it matched."""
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
                like = bucket_layout(parameter, is_row_major)
                self._segments[parameter] = Segment.of(name, like, FP32, FP32)
        self._buckets[key] = [
            self._segments[p].in_formats(*policy.gradient_formats(self._aliases.get(p, ())))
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


def _placement(parameter: Tensor) -> Placement:
    return Placement.whole(parameter.shape, parameter.is_complex())
