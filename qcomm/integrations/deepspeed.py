"""`compress_engine`: put qcomm's collectives into a DeepSpeed engine, and keep its state."""

import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from qcomm._torch.compiler import never_compiled
from qcomm.collectives import arguments
from qcomm.comm import agreement
from qcomm.comm.lane import lane_of
from qcomm.integrations import deepspeed_internals as internals
from qcomm.integrations import one_node, trainer_files
from qcomm.integrations.deepspeed_gradients import Frame, Gradients
from qcomm.integrations.deepspeed_weights import Weights
from qcomm.integrations.fsdp_weights import Place, check_place
from qcomm.metrics.monitor import Monitor
from qcomm.training import checkpoint
from qcomm.training.checkpoint import Record
from qcomm.training.placement import Placement
from qcomm.training.policy import Formats, Overrides, Policy, aliases
from qcomm.training.residuals import Piece
from qcomm.training.state import HookedState

__all__ = ["DeepSpeedState", "compress_engine"]

_ATTRIBUTE, _FILE = "qcomm_state", "qcomm"  # on an engine, and in a checkpoint's folder


class DeepSpeedState(HookedState):
    """What `compress_engine` returns, and the only way to get one.

    Its counters cover the whole step: the weights' all-gathers, and the gradients. Its step is the
    engine's `global_steps`. The engine saves and loads it with its own checkpoints.
    """

    _kind = "DeepSpeed"
    _engine: Any = None  # a copy has none
    _gradients: Gradients | None = None
    _origin: int | None = None  # the engine's step at this state's step 0, if those may differ

    def __init__(self, engine: Any, policy: Policy, weight_copy: Place | None) -> None:
        super().__init__(policy)
        self._engine, self._aliases = engine, aliases(engine.module, "module.")
        shards, self._known = internals.shards(engine), dict[str, Placement]()
        for parameter, (name, *_) in self._aliases.items():
            shape, shard = internals.shape(parameter), dist.get_rank() % shards
            self._known[name] = Placement(
                shape, [math.prod(shape)], [], 0, shards, shard, shards == 1
            )
        self._settings = {
            "operation": "compress_engine",
            "ZeRO stage": int(engine.zero_optimization_stage()),
            "length": sum(each.local_shape[0] for each in self._known.values()),
            "weight_copy": str(weight_copy),
        }
        self._lane = lane = lane_of(arguments.groups(None), engine.device)
        self._check_policy(policy)
        if dist.get_world_size() == 1:
            return

        route, reducer = lane.run(lambda lane: lane.route), self._reducer
        lane.run(lambda _: route.connect())
        one_node.say_once(route.size, lane.is_on_one_node)
        nbytes = internals.copy_bytes(engine, len(route.carried(0)))
        weights = Weights(lane, route, reducer.count, weight_copy, nbytes)
        scaled = functools.partial(internals.scaled, engine)
        self._gradients = Gradients(
            lane, route, reducer, policy, self._aliases, self._known, self._next_step, scaled
        )
        internals.install(engine, self._gradients, weights)
        internals.follow_checkpoints(engine, self._save, self._load)

    @never_compiled
    def set_format(self, format: Formats, *, overrides: Overrides | None = None) -> None:
        """Send the next steps as `format`. Every rank calls it, between the same two steps.

        Options that are left out stay as they were, and residuals go into the next step. "fp32"
        with no option turns all quantization off until the next call. A schedule counts from the
        run's step 0. The change is saved with the state.

        Raises:
            TypeError: an option has the wrong type.
            ValueError: a format hides NaN or Inf, a pattern matches no parameter, or the ranks
                disagree. Nothing is changed.
            RuntimeError: it is called during backward, or on a state that serves no engine.
        """
        self._set_format(format, overrides=overrides)
        self._loaded()

    def count_own_steps(self) -> None:
        """For `qcomm run` alone: warm up again after a checkpoint that has no state that fits."""
        self._origin = int(self._engine.global_steps)

    def _check_policy(self, policy: Policy) -> None:
        if self._engine is None:
            raise RuntimeError(
                "this DeepSpeedState is a copy; call set_format on what compress_engine returned"
            )
        settings = {**self._settings, **policy.settings(self.step)}
        self._lane.run(lambda lane: agreement.check(lane.links, settings))
        policy.check_matches(self._aliases)

    def _save(self, folder: Path) -> None:
        trainer_files.save(self, folder, _FILE)

    def _load(self, folder: Path | None) -> None:
        def load(state: HookedState, step: int) -> None:
            if folder is not None:
                trainer_files.load(state, folder, _FILE, step)
            elif self._gradients:
                self._gradients.drop_residuals()
                self._reducer.go_to(step)

        if self._origin is None:
            load(self, self.step)
        else:
            trainer_files.load_or_warm_up(self, load)
            self._origin = self._engine.global_steps - self._reducer.step

    def _next_step(self) -> int:
        if self._engine is None:
            return self._reducer.step
        return int(self._engine.global_steps) - (self._origin or 0)

    def _loaded(self) -> None:
        if self._gradients:
            self._gradients.policy = self._policy

    def _unpickled(self, placements: dict[str, Placement], fields: Mapping[str, Any]) -> None:
        self._known = placements

    def _placements(self) -> Mapping[str, Placement]:
        return self._known

    def _record(self) -> Record:
        record = super()._record()
        for name, some in record.pieces.items():
            some[:] = map(self._frame(name).unframed, some)
        return record

    def _accept(self, records: Sequence[Record]) -> dict[str, list[Piece]]:
        pieces = checkpoint.pieces_for(records, self._known)
        return {name: list(map(self._frame(name).framed, some)) for name, some in pieces.items()}

    def _frame(self, name: str) -> Frame:
        return Frame.of(name, self._known[name].shape, self._known[name].shards)

    def _read_version_1(self, state_dict: Mapping[str, Any]) -> Record:
        raise ValueError("state_dict is damaged: no DeepSpeed state has version 1")

    def _first_rank(self, name: str) -> int:
        return 0


def compress_engine(
    engine: Any,
    format: Formats | None = None,
    *,
    weight_copy: Place | None = "auto",
    overrides: Overrides | None = None,
    start_step: int = 0,
    error_feedback: bool = False,
    monitor: Monitor | None = None,
) -> DeepSpeedState:
    """Send a DeepSpeed engine's gradients as `format`, and its weights losslessly.

    Call it on every rank, after `deepspeed.initialize` and before `engine.load_checkpoint`. It
    serves ZeRO stages 0 to 3, and follows the engine's steps, loss scale and checkpoints.

    Args:
        engine: a `DeepSpeedEngine`, with or without an optimizer.
        format: a format, or a schedule of them by first optimizer step, such as
            `{0: "rot8", 100: "rot4"}`. By default, "rot5" after a warm-up in "rot8".
        weight_copy: where to keep the copy of the weights that lets only their changes cross:
            "device", "host", or None for no copy. "auto" keeps none in a GPU's memory, and
            neither do ZeRO-1 and 2.
        overrides: other formats for some gradients, such as `{"*.bias": "fp32"}`. Keys are shell
            patterns of names, and the first that matches wins.
        start_step: send this many optimizer steps uncompressed first.
        error_feedback: add what quantization lost in each step to the next. The ranks of a node
            keep four to six bytes for each parameter of the whole model between them.
        monitor: a `Monitor`, to record the error of the gradients sent.

    Returns:
        The state, which counts bytes.

    Raises:
        TypeError: `engine` is no `DeepSpeedEngine`, or an option has the wrong type.
        ValueError: a format hides NaN or Inf, a schedule lacks step 0, a pattern matches no
            parameter, `weight_copy` is unknown, or the ranks disagree.
        NotImplementedError: qcomm cannot serve one of the engine's settings, or this version of
            DeepSpeed. Nothing is changed.
        RuntimeError: the engine is compressed already.
    """
    policy = Policy.of(
        format,
        overrides=overrides,
        start_step=start_step,
        error_feedback=error_feedback,
        monitor=monitor,
    )
    check_place(weight_copy)
    if not internals.is_engine(engine):
        raise TypeError(
            f"engine must be a DeepSpeedEngine, not {type(engine).__name__}; pass the first result "
            "of deepspeed.initialize"
        )
    if state_of(engine) is not None:
        raise RuntimeError("the engine is compressed already; call set_format on its state")
    internals.check(engine)
    vars(engine)[_ATTRIBUTE] = state = DeepSpeedState(engine, policy, weight_copy)
    return state


def state_of(engine: Any) -> DeepSpeedState | None:
    """Return the state that `compress_engine` gave this engine, if it has."""
    return vars(engine).get(_ATTRIBUTE)
