"""FSDP's private state. tests/private_api/test_fsdp.py has a test for each name here."""

import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn


class Shard(NamedTuple):
    """How FSDP cuts up a parameter, or what tensor parallelism has left of it on this rank."""

    whole: torch.Size
    dim: int
    shape: torch.Size  # of every rank's shard, padding included


class ShardedGroup:
    """FSDP's record of the parameters that one `fully_shard` call has put on one mesh.

    A callback replaces any that an earlier `ShardedGroup` of the same record was given.
    """

    def __init__(self, record: Any, module: Any) -> None:
        self._record, info = record, record.mesh_info
        self.module = module  # one of the modules that were sharded together
        self.mesh, self.device = info.mesh, record.device
        dims = info.shard_mesh_dim, info.replicate_mesh_dim
        self.shards, self.replicas = (1 if dim is None else info.mesh.size(dim) for dim in dims)
        self.shard, self.replica = (
            0 if dim is None else info.mesh.get_local_rank(dim) for dim in dims
        )
        self.cuts = [
            Shard(each._orig_size, each.fsdp_placement.dim, each.padded_sharded_param_size)
            for each in record.fsdp_params
        ]

    @property
    def parameters(self) -> list[Any]:
        """The parameters that the modules hold now. FSDP sees a replacement only in lazy init."""
        places = [each._module_info for each in self._record.fsdp_params]
        return [getattr(place.module, place.param_name) for place in places]

    @property
    def sharded_parameters(self) -> list[Tensor]:
        """The parameters that an optimizer holds, even while the modules hold unsharded ones."""
        return [each.sharded_param for each in self._record.fsdp_params]

    @property
    def gradients(self) -> list[Tensor]:
        """This rank's shards of all that backward has added up so far."""
        gradients = [each.sharded_param.grad for each in self._record.fsdp_params]
        return [each._local_tensor for each in gradients if each is not None]

    @property
    def collectives(self) -> tuple[Any, Any]:
        """The reduce-scatter and the all-gather in use."""
        return self._record._reduce_scatter_comm, self._record._all_gather_comm

    def set_reduce_scatter(self, collective: Any) -> None:
        """`FSDPModule`'s own setters refuse a module that has several groups."""
        self._record._reduce_scatter_comm = collective

    def set_all_gather(self, collective: Any) -> None:
        self._record._all_gather_comm = collective

    @property
    def gathers_again(self) -> bool:
        """Whether the shards were cut from forward's parameters, by `reshard_after_forward=n`."""
        return bool(self._record.is_sharded_post_forward)

    @property
    def shard_group(self) -> dist.ProcessGroup:
        return self._record.mesh_info.shard_process_group

    @property
    def shard_bytes(self) -> int:
        """The size of what this rank gives to an all-gather, unless a tensor subclass chooses."""
        dtype = self._record.mp_policy.param_dtype
        pairs = zip(self.cuts, self.parameters, strict=True)
        return sum(cut.shape.numel() * (dtype or each.dtype).itemsize for cut, each in pairs)

    def next_shard(self) -> Tensor:
        """What this rank would give to an all-gather that started now."""
        from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
            _get_param_all_gather_inputs,
        )

        inputs = _get_param_all_gather_inputs(self._record.fsdp_params)
        parts = [part for some in inputs for part in some]
        is_mixed = len({part.dtype for part in parts}) > 1
        joined = torch.cat([part.view(torch.uint8) for part in parts])
        return joined if is_mixed else joined.view(parts[0].dtype)

    @property
    def needs_gather(self) -> bool:
        """Whether the modules hold their usual shards, and no gather of them is under way."""
        return bool(self._record.is_sharded) and self._record._all_gather_result is None

    def has_root_of(self, other: "ShardedGroup") -> bool:
        """Whether both groups are under one root module. FSDP settles that in the first pass."""
        return self._record.comm_ctx is other._record.comm_ctx

    @property
    def forward_pass(self) -> object:
        """An object that stands for the root's running forward pass, or None between passes."""
        context = self.module._get_fsdp_state()._state_ctx
        root = context.iter_forward_root
        if root is not None and "qcomm_pass" not in vars(root):

            def begin(*args: Any) -> Any:
                if context.iter_forward_root is None:
                    root.qcomm_pass = object()
                return type(root)._root_pre_forward(root, *args)

            root.qcomm_pass, root._root_pre_forward = object(), begin
        return None if root is None else root.qcomm_pass

    def wait_for_optimizer(self) -> None:
        """In a pass, make this stream wait for what the gathers do, `set_post_optim_event` too."""
        context = self._record.comm_ctx
        context.device_handle.current_stream().wait_stream(context.all_gather_copy_in_stream)

    def dividing(self) -> tuple[Any, Any, float]:
        """The ops of the reduce-scatter and the all-reduce, and the divisor that follows them."""
        from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
            _get_gradient_divide_factors,
        )

        record, policy = self._record, self._record.mp_policy
        stored = [each.sharded_param for each in record.fsdp_params]
        dtype = next((each for each in stored if each.requires_grad), stored[0]).dtype
        _, divisor, scatter_op, all_reduce_op = _get_gradient_divide_factors(
            getattr(record.mesh_info, "shard_process_group", None),
            getattr(record.mesh_info, "replicate_process_group", None),
            policy.reduce_dtype or policy.param_dtype or dtype,
            self.device.type,
            record.gradient_divide_factor,
            record.force_sum_reduction_for_comms,
        )
        return scatter_op, all_reduce_op, divisor or 1

    def before_gathering(self, callback: Callable[[], None]) -> None:
        """Call `callback` before a gather of the usual shards, and before FSDP changes stream."""
        record = self._record

        def tell(*args: Any, **options: Any) -> None:
            if self.needs_gather:
                callback()
            type(record).unshard(record, *args, **options)

        record.unshard = tell

    def before_reducing(self, callback: Callable[[list[int]], None]) -> None:
        """Call `callback(about_to_reduce(record))` before each reduction that has gradients."""
        record = self._record

        def tell(*args: Any) -> None:
            if indices := about_to_reduce(record):
                callback(indices)
            type(record).post_backward(record, *args)

        record.post_backward = tell

    def after_last_backward(self, callback: Callable[[], None]) -> None:
        """Call `callback` after backward, on a stream that has waited for the gradients."""
        record = self._record

        def tell() -> None:
            type(record).finalize_backward(record)
            callback()

        record.finalize_backward = tell

    def replace_replica_group(self, stand_in: Callable[[dist.ProcessGroup], Any]) -> None:
        """Have HSDP call `allreduce` on `stand_in(group)`, and not on its group of replicas."""
        self._record.mesh_info = info = copy.copy(self._record.mesh_info)  # others may share it
        info.replicate_process_group = stand_in(self.mesh.get_group(info.replicate_mesh_dim))


def about_to_reduce(record: Any) -> list[int]:
    """The indices of the parameters whose gradients a group's `post_backward` will now send.

    FSDP leaves out those that got no gradient, and does not tell the collective.
    """
    unused_too = getattr(record, "reduce_scatter_unused_params", False)
    return [
        index
        for index, each in enumerate(record.fsdp_params)
        if record.reduce_grads
        and hasattr(each, "_unsharded_param")
        and (
            each.unsharded_accumulated_grad is not None
            or each.unsharded_param.grad is not None
            or (unused_too and each.unsharded_param.requires_grad)
        )
    ]


def reducing_method() -> tuple[type, str]:
    """The method of a group's record in which FSDP2 sums its gradients."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    return FSDPParamGroup, "post_backward"


def gathering_method() -> tuple[type, str]:
    """The method of a group's record in which FSDP2 gathers its weights."""
    return reducing_method()[0], "unshard"


def root_method() -> tuple[type, str]:
    """The method that a module's state runs before a forward pass, and any gather of that pass."""
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    return FSDPState, "_lazy_init"


def new_root(state: Any) -> nn.Module | None:
    """The module of a state whose `root_method` is about to make it a root, for the first time."""
    return state._modules[0] if state._is_root is None and len(state._modules) == 1 else None


def is_default_reduce_scatter(collective: object) -> bool:
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

    return type(collective) is DefaultReduceScatter


def flat_parameter_starts(parameter: Tensor | None, numel: int) -> list[int]:
    """Where FSDP1's parameters start in a flat parameter's gradient, whole or one shard's.

    Any other parameter has none.
    """
    flat: Any = parameter
    if not hasattr(flat, "_numels_with_padding"):
        return []
    if numel >= sum(flat._numels_with_padding):
        return list(itertools.accumulate(flat._numels_with_padding))
    return [each.offset_in_shard for each in flat._shard_param_infos if each.in_shard]


def sharded_groups(model: nn.Module) -> list[ShardedGroup]:
    """The groups in a model. Modules that were sharded together have one among them."""
    from torch.distributed.fsdp import FSDPModule  # takes most of a second

    holders = {}
    for module in (module for module in model.modules() if isinstance(module, FSDPModule)):
        state = module._get_fsdp_state()
        # A module has a group for each mesh that `shard_placement_fn` chose. torch 2.11 has one.
        records = getattr(state, "_fsdp_param_groups", None)
        for record in filter(None, [state._fsdp_param_group] if records is None else records):
            holders[record] = module
    return [ShardedGroup(record, module) for record, module in holders.items()]
