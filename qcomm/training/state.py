"""What a reducer shows its users, through a hook or `ErrorFeedback`: counters and checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from qcomm import checks
from qcomm.collectives import arguments
from qcomm.comm.link import Traffic
from qcomm.training import checkpoint, placement
from qcomm.training.checkpoint import Record
from qcomm.training.feedback import Piece, Residuals
from qcomm.training.gradients import Reducer
from qcomm.training.placement import Placement

_Sent = TypeVar("_Sent")


class State:
    """One rank's state."""

    _kind: str
    _reducer: Reducer
    _formats: Mapping[str, Any] = {}  # what `set_format` has changed, as plain data

    def __setattr__(self, name: str, value: Any) -> None:
        checks.settable(self, name, value)
        super().__setattr__(name, value)

    @property
    def step(self) -> int:
        """The number of the next step. For a hook, a step is an optimiser step."""
        return self._next_step()

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank has sent to other nodes; on one node, to other ranks."""
        return self._reducer.traffic.sent

    @property
    def bytes_saved(self) -> int:
        """This rank's part of the fewest bytes that plain bf16 could send, less `bytes_sent`."""
        return self._reducer.traffic.saved

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's counters, step, formats and residuals. Nothing is sent.

        It suits `torch.distributed.checkpoint`, and `torch.load` with `weights_only=True`.
        """
        rank, world_size = self._rank_in_job()
        return checkpoint.write(
            self._kind, self._formats, self.step, world_size, {rank: self._record()}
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
        arriving = _gather((ours, {name: self._first_rank(name) for name in ours.pieces}))
        records = _add_up(arriving) if summed else [record for record, _ in arriving]
        if dist.get_rank() != 0:
            return None
        return checkpoint.write(
            self._kind, self._formats, self.step, len(records), dict(enumerate(records))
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
        formats = checkpoint.formats_in(state_dict) if version >= 3 else self._formats
        self._check_formats(formats)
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
        traffic = Traffic()
        for record in records:
            traffic.add(record.traffic.sent, record.traffic.plain)
        self._reducer.restore(step, traffic, residuals)
        self._formats = formats
        self._loaded()

    def _next_step(self) -> int:
        return self._reducer.step

    def _check_formats(self, formats: Mapping[str, Any]) -> None:
        pass

    def _record(self) -> Record:
        reducer = self._reducer
        reducer.follow_loss_scale()
        pieces = reducer.residuals.copies() if reducer.residuals else {}
        return Record(reducer.traffic, self._placements(), pieces)

    def _rank_in_job(self) -> tuple[int, int]:
        """And the world size."""
        return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def _placements(self) -> Mapping[str, Placement]:
        raise NotImplementedError

    def _prepare_to_load(self) -> None:
        pass

    def _loaded(self) -> None:
        pass

    def _read_version_1(self, state_dict: Mapping[str, Any]) -> Record:
        raise NotImplementedError

    def _accept(self, records: Sequence[Record]) -> dict[str, list[Piece]]:
        """Check that the records are this model's, and give their residuals for this rank."""
        raise NotImplementedError

    def _first_rank(self, name: str) -> int:
        """Of those that average this parameter's gradient."""
        raise NotImplementedError


def _gather(ours: _Sent) -> Iterator[_Sent]:
    """On rank 0, what each rank has, in turn. NCCL would take it all through that rank's GPU."""
    group = dist.new_group(backend="gloo")
    if dist.get_rank() != 0:
        dist.send_object_list([ours], 0, group)
    else:
        yield ours
        for rank in range(1, dist.get_world_size()):
            box: list[Any] = [None]
            dist.recv_object_list(box, rank, group)
            yield box[0]
    dist.barrier(group)
    dist.destroy_process_group(group)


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
