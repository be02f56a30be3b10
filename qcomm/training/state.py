"""What users hold of a training run: its counters, step and formats, and their checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from qcomm import _torch, checks
from qcomm.collectives import arguments
from qcomm.comm import objects
from qcomm.comm.traffic import ByteCount
from qcomm.training import checkpoint, migrations, placement
from qcomm.training.checkpoint import Record
from qcomm.training.gradients import Reducer
from qcomm.training.placement import Placement
from qcomm.training.policy import Formats, Policy
from qcomm.training.residuals import Piece, Residuals
from qcomm.training.steps import Steps


class State:
    """One rank's state: the base of `ErrorFeedback` and of the hooks' states."""

    _kind: str  # stored in a `state_dict`, which loads only into the same kind

    def __init__(self, policy: Policy) -> None:
        self._initial = self._policy = policy
        self._changes: Mapping[str, Any] = {}  # what `set_format` did to `_initial`, as plain data
        self._reducer = Reducer(policy)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds plain data, so that internal classes can change. It drops the monitor."""
        policy, reducer = self._initial, self._reducer
        pieces = reducer.residuals.copies() if reducer.residuals else {}
        return {
            "pickle_version": 1,
            "options": {
                **policy.formats(),
                "start_step": policy.start_step,
                "error_feedback": policy.error_feedback,
                "grad_scaler": policy.grad_scaler,
            },
            "changes": self._changes,
            "step": self.step,
            "count": {"sent": reducer.count.sent, "plain": reducer.count.plain},
            "loss_scale": reducer.loss_scale,
            "residuals": {name: list(map(tuple, some)) for name, some in pieces.items()},
            "placements": {name: each._asdict() for name, each in self._placements().items()},
            "attributes": migrations.public_attributes(vars(self)),
        }

    def __setstate__(self, fields: dict[str, Any]) -> None:
        fields = migrations.upgrade_pickle(fields)
        State.__init__(self, Policy.of(**fields["options"]))
        self._changes = fields["changes"]
        self._policy = self._initial.with_changes(self._changes)
        pieces = {n: [Piece(*each) for each in some] for n, some in fields["residuals"].items()}
        self._reducer.restore(fields["step"], ByteCount(**fields["count"]), Residuals(pieces))
        self._reducer.loss_scale = fields["loss_scale"]
        self._unpickled({n: Placement(**each) for n, each in fields["placements"].items()}, fields)
        vars(self).update(fields["attributes"])

    def __setattr__(self, name: str, value: Any) -> None:
        checks.settable(self, name, value)
        super().__setattr__(name, value)

    @property
    def step(self) -> int:
        """The number of the next step. For a hook, a step is an optimizer step."""
        return self._next_step()

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank has sent to other nodes; on one node, to other ranks."""
        return self._reducer.count.sent

    @property
    def bytes_saved(self) -> int:
        """This rank's part of the fewest bytes that plain bf16 could send, less `bytes_sent`."""
        return self._reducer.count.saved

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's counters, step, formats and residuals. Nothing is sent.

        It suits `torch.distributed.checkpoint`, and `torch.load` with `weights_only=True`.
        """
        rank, world_size = self._rank_in_job()
        return checkpoint.write(
            self._kind, self._changes, self.step, world_size, {rank: self._record()}
        )

    def gather_state_dict(self, *, summed: bool = False) -> dict[str, Any] | None:
        """Every rank's state as one, for rank 0 alone to save. Every rank of the job calls it.

        Args:
            summed: keep only the sum of each parameter's residuals, which takes four bytes for each
                value on any number of nodes. Resuming then loses nothing, but is not bit for bit.

        Returns:
            On rank 0, what `load_state_dict` takes on every rank of any world size. Elsewhere None.

        Raises:
            TypeError: `summed` is not a bool.
            RuntimeError: there is no process group.
        """
        if not isinstance(summed, bool):
            raise TypeError(f"summed must be True or False, not {summed!r}")
        arguments.groups(None)
        ours = self._record()
        arriving = objects.gather((ours, {name: self._first_rank(name) for name in ours.pieces}))
        records = _add_up(arriving) if summed else [record for record, _ in arriving]
        if dist.get_rank() != 0:
            return None
        return checkpoint.write(
            self._kind, self._changes, self.step, len(records), dict(enumerate(records))
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a saved state, on every rank. The options, buckets and nodes may differ.

        The world size may too, if it comes from a distributed checkpoint or `gather_state_dict`.
        The formats become those of this state's options, with what `set_format` had changed.

        Raises:
            ValueError: it is damaged, newer than this qcomm, or from another model, wrapper or
                rank; or it holds residuals, and `error_feedback` is off. Nothing is changed.
            RuntimeError: there is no process group.
        """
        version = checkpoint.version_of(state_dict, self._kind)
        arguments.groups(None)
        self._prepare_to_load()
        changes = checkpoint.changes_in(state_dict) if version >= 3 else self._changes
        with checkpoint.reading():
            policy = self._initial.with_changes(changes)
        if version == 1:
            step, records = 0, [self._read_version_1(state_dict)]
        else:
            step, records = checkpoint.read(state_dict, *self._rank_in_job())
        if self._reducer.residuals is None and any(record.pieces for record in records):
            raise ValueError(
                "state_dict holds residuals, which would be lost with error_feedback=False; "
                "turn it on, or start without the state"
            )
        residuals = Residuals(self._accept(records))
        count = ByteCount()
        for record in records:
            count.add(record.bytes.sent, record.bytes.plain)
        self._reducer.restore(step, count, residuals)
        self._policy, self._changes = policy, changes
        self._loaded()

    def _next_step(self) -> int:
        return self._reducer.step

    def _record(self) -> Record:
        reducer = self._reducer
        reducer.follow_loss_scale()
        pieces = reducer.residuals.copies() if reducer.residuals else {}
        return Record(reducer.count, self._placements(), pieces)

    def _rank_in_job(self) -> tuple[int, int]:
        """Return (rank, world_size)."""
        return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def _placements(self) -> Mapping[str, Placement]:
        raise NotImplementedError

    def _unpickled(self, placements: dict[str, Placement], fields: Mapping[str, Any]) -> None:
        """Set the subclass's own attributes, as `__init__` would have."""
        raise NotImplementedError

    def _prepare_to_load(self) -> None:
        pass

    def _loaded(self) -> None:
        pass

    def _read_version_1(self, state_dict: Mapping[str, Any]) -> Record:
        raise NotImplementedError

    def _accept(self, records: Sequence[Record]) -> dict[str, list[Piece]]:
        """Check that the records are this model's, and return their residuals for this rank."""
        raise NotImplementedError

    def _first_rank(self, name: str) -> int:
        """Return the lowest of the ranks that average this parameter's gradient."""
        raise NotImplementedError


class HookedState(State):
    """The base of the DDP and FSDP2 hooks' states, whose formats follow the optimizer's steps."""

    _steps: Steps

    def follow_trainer(self, step: int, *, rewound: bool) -> None:
        """For the trainers' adapters alone. Residuals of steps that were undone are dropped."""
        if rewound:
            self._reducer.restore(step, self._reducer.count, Residuals())
        self._steps.go_to(step)

    def _set_format(self, format: Formats, **formats: Any) -> None:
        if self._reducer.in_pass and _torch.autograd.in_backward():
            raise RuntimeError("set_format was called during backward; call it between steps")
        policy = self._policy.changed(format, **formats)
        self._check_policy(policy)
        self._policy, self._changes = policy, policy.changes_from(self._initial)

    def _check_policy(self, policy: Policy) -> None:
        """Raise unless the ranks agree on `policy`, and its patterns match the model."""
        raise NotImplementedError

    def _next_step(self) -> int:
        return self._steps.next

    def _loaded(self) -> None:
        self._steps.go_to(self._reducer.step)


def _add_up(arriving: Iterator[tuple[Record, Mapping[str, int]]]) -> list[Record]:
    """Move each parameter's residuals to the first of the ranks that average it, as one sum."""
    records: list[Record] = []
    for record, first_ranks in arriving:
        records.append(record._replace(pieces={}))
        for name, pieces in record.pieces.items():
            first = records[first_ranks[name]]
            ours, theirs = first.placements[name], record.placements[name]
            terms = [(ours, piece) for piece in first.pieces.get(name, ())]
            terms += [(theirs, piece) for piece in pieces]
            first.pieces[name] = [placement.summed(terms, ours)]
    return records
