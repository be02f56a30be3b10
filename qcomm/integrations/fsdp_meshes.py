"""What the collectives of one `compress_fsdp` share: a policy, and the routes of each mesh."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

from qcomm._torch.fsdp import ShardedGroup
from qcomm.comm import agreement
from qcomm.comm.lane import lane_of
from qcomm.comm.topology import Network, Route
from qcomm.training.gradients import Reducer
from qcomm.training.policy import Policy, Spellings
from qcomm.training.steps import Steps


class Routes:
    """The route of each group of one mesh. If the mesh has several nodes, only they are slow."""

    def __init__(self, mesh: Any, device: torch.device, settings: agreement.Settings) -> None:
        self._groups, self._device = mesh.get_all_groups(), device
        self.check(settings)
        self._spans_nodes = lane_of(self._groups, device).run(Network.spans_nodes)
        self._routes: dict[dist.ProcessGroup, Route] = {}
        for group in self._groups:
            self.of(group)

    def check(self, settings: agreement.Settings) -> None:
        lane = lane_of(self._groups, self._device)
        lane.run(lambda network: agreement.check(network.links, settings))

    def of(self, group: dist.ProcessGroup) -> Route:
        if group not in self._routes:
            find = Network.route_between_nodes if self._spans_nodes else attrgetter("route")
            self._routes[group] = lane_of([group], self._device).run(find)
        return self._routes[group]


class Meshes:
    def __init__(
        self,
        reducer: Reducer,
        steps: Steps,
        policy: Policy,
        spellings: Mapping[str, Spellings],
        groups: Sequence[ShardedGroup],
        settings: agreement.Settings,
    ) -> None:
        self.reducer, self.policy, self.spellings = reducer, policy, spellings
        self._steps, self._settings = steps, settings
        devices = {group.mesh: group.device for group in groups}
        self.routes = {mesh: Routes(mesh, on, self._all(policy)) for mesh, on in devices.items()}
        policy.check_matches(spellings)
        self._unchecked = set(self.routes.values())  # some ranks may yet load a state

    def adopt(self, policy: Policy) -> None:
        for routes in self.routes.values():
            routes.check(self._all(policy))
        policy.check_matches(self.spellings)
        self.policy = policy

    def restore(self, policy: Policy) -> None:
        """Where the step decides a format, ranks compare before each mesh's next collective."""
        self.policy = policy
        if policy.last_change or policy.param_fmt:
            self._unchecked = set(self.routes.values())

    def current(self, routes: Routes) -> Policy:
        """This step's policy, for a collective on these routes."""
        self._steps.look()
        if routes in self._unchecked:
            routes.check(self._all(self.policy))
            self._unchecked.remove(routes)
        return self.policy.at(self.reducer.step)

    def _all(self, policy: Policy) -> agreement.Settings:
        return {**self._settings, **policy.settings(self._steps.next)}
