"""The schedulers of one engine. Under `external_launcher` each rank has its own."""

from typing import Any, TypeVar

import torch
from vllm.distributed.parallel_state import get_pcp_group, get_pp_group, get_tp_group

from kvtier import InvalidArgument

_Value = TypeVar("_Value")


def has_peers(vllm_config: Any) -> bool:
    parallel = vllm_config.parallel_config
    return parallel.distributed_executor_backend == "external_launcher" and bool(_groups())


class Peers:
    def __init__(self, vllm_config: Any) -> None:
        self._groups = _groups() if has_peers(vllm_config) else []
        self.is_first = not any(group.rank_in_group for group in self._groups)

    def __bool__(self) -> bool:
        """Whether there are others."""
        return bool(self._groups)

    def gather(self, subject: str, value: _Value) -> list[_Value]:
        """What each has to say, in the same order for all. It waits until all have called."""
        said = [(subject, value)]
        for group in self._groups:
            parts: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(parts, said, group.cpu_group)
            said = [one for part in parts for one in part]
        if len(subjects := {subject for subject, _ in said}) > 1:
            raise InvalidArgument(
                f"kvtier found this engine's ranks at different calls ({sorted(subjects)}); under "
                "external_launcher, make each request, reset, sleep and update on every rank"
            )
        return [value for _, value in said]

    def leave(self) -> None:
        """At an exit, for which no rank waits."""
        self._groups = []


def _groups() -> list[Any]:
    groups = get_tp_group(), get_pcp_group(), get_pp_group()
    return [group for group in groups if group.world_size > 1]
