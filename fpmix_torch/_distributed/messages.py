"""Two ways to move the rows of `wire.Ranks` between torch's ranks: as collectives, or from rank to rank."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

# Far from the small numbers that a program gives its own messages.
_EXCHANGE_TAG, _GATHER_TAG = 0x7F80_0000, 0x7F80_0001


class Collectives:
    """Every rank must start these at the same place among the group's other collectives."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = checked_group(group)
        self.count = self.group.size()

    def exchange(self, rows: Tensor) -> Tensor:
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows, group=self.group)
        return received

    def gather(self, row: Tensor) -> Tensor:
        rows = row.new_empty(self.count, row.shape[1])
        dist.all_gather(list(rows.unbind()), row[0], self.group)
        return rows


class TaggedMessages(Collectives):
    """The same traffic for gloo, which matches a message by its tag and not by its place among the collectives.

    So one thread may send these while another starts collectives on the group. They take none of gloo's few worker
    threads either. NCCL ignores tags.
    """

    def exchange(self, rows: Tensor) -> Tensor:
        return self._swap(rows.cpu().unbind(), _EXCHANGE_TAG).to(rows.device)

    def gather(self, row: Tensor) -> Tensor:
        return self._swap([row[0].cpu()] * self.count, _GATHER_TAG).to(row.device)

    def _swap(self, rows: Sequence[Tensor], tag: int) -> Tensor:
        """Sends row i to rank i. gloo sends from the host's memory only."""
        rank = dist.get_rank(self.group)
        received = rows[rank].new_empty(self.count, len(rows[rank]))
        received[rank] = rows[rank]
        requests = []
        # Each rank begins with a different peer, so that they do not all crowd the first.
        for distance in range(1, self.count):
            target, source = (rank + distance) % self.count, (rank - distance) % self.count
            requests.append(dist.isend(rows[target], group=self.group, tag=tag, group_dst=target))
            requests.append(dist.irecv(received[source], group=self.group, tag=tag, group_src=source))
        for request in requests:
            assert request is not None, "torch gives no request only to a process outside the group"
            request.wait()
        return received


def checked_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if dist.get_world_size(group) < 1:
        raise ValueError("this process is not in that group. Call the collective only on the group's ranks.")
    group = dist.group.WORLD if group is None else group
    assert group is not None, "without a default group, get_world_size has raised"
    return group


def can_send_tagged(group: dist.ProcessGroup, device: torch.device) -> bool:
    # At this level of debugging the ranks compare their counts of operations at each collective, messages included.
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        return False
    return f"{device.type}:gloo" in dist.get_backend_config(group).split(",")
