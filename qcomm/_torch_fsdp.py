"""FSDP2's private state. tests/test_torch_fsdp_private.py has a test for each name here."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor


class ShardedGroup:
    """FSDP's record of the parameters that one `fully_shard` call holds."""

    def __init__(self, record: Any, module: Any) -> None:
        self._record, info = record, record.mesh_info
        self.module = module  # one of those that were sharded together
        self.mesh, self.device = info.mesh, record.device
        self.shards, self.replicas = (
            1 if dim is None else info.mesh.size(dim)
            for dim in (info.shard_mesh_dim, info.replicate_mesh_dim)
        )

    @property
    def parameters(self) -> Sequence[Tensor]:
        return [each.sharded_param for each in self._record.fsdp_params]

    def before_reducing(self, callback: Callable[[dict[int, int]], None]) -> None:
        """FSDP leaves out parameters that got no gradient, and does not tell the collective.

        `callback` gets the padded size of each shard that is in, by its index in `parameters`.
        """
        record, post_backward = self._record, self._record.post_backward

        def tell(*args: Any) -> None:
            unused_too = getattr(record, "reduce_scatter_unused_params", False)
            sizes = {
                index: each.padded_sharded_param_size.numel()
                for index, each in enumerate(record.fsdp_params)
                if hasattr(each, "_unsharded_param")
                and (
                    each.unsharded_accumulated_grad is not None
                    or each.unsharded_param.grad is not None
                    or (unused_too and each.unsharded_param.requires_grad)
                )
            }
            callback(sizes)
            post_backward(*args)

        record.post_backward = tell

    def replace_replica_group(self, stand_in: Callable[[dist.ProcessGroup], Any]) -> None:
        """Have HSDP call `allreduce` on `stand_in(group)`, and not on its group of replicas."""
        self._record.mesh_info = info = copy.copy(self._record.mesh_info)  # others may share it
        info.replicate_process_group = stand_in(self.mesh.get_group(info.replicate_mesh_dim))


def sharded_groups(modules: Iterable[Any]) -> list[ShardedGroup]:
    """The groups of some `FSDPModule`s. Modules that were sharded together have one among them."""
    holders = {}
    for module in modules:
        state = module._get_fsdp_state()
        if len(getattr(state, "_fsdp_param_groups", ())) > 1:
            raise NotImplementedError(
                f"{type(module).__name__} shards its parameters over several meshes, where FSDP "
                "takes no custom collective; call fully_shard once for each mesh"
            )
        if record := state._fsdp_param_group:
            holders[record] = module
    return [ShardedGroup(record, module) for record, module in holders.items()]
