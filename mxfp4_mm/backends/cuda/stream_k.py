"""`tiled.cu` with Stream-K, followed by `stream_k.cu`."""

from dataclasses import dataclass

from mxfp4_mm.backends.cuda.tiled import Schedule, TiledConfig
from mxfp4_mm.errors import InputError
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import Problem

# Each part of a shared tile costs a write and a read of its sums, so it must be worth them.
_LEAST_SHARED_K, _MOST_PARTS = 512, 16
# On an H100, sharing a wave that is fuller than this was slower than leaving its tiles whole.
_FULLEST_SHARED_WAVE = 0.75


@dataclass(frozen=True)
class StreamKConfig(TiledConfig):
    """The tiles of the last wave are cut along K, so that every SM has a share of them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exchanges:
            raise InputError(f"{self!r}: expected no other split of K")

    def __str__(self) -> str:
        return f"{super().__str__()} stream-k"

    def refusal(self, problem: Problem) -> str | None:
        if problem.operation.grouped:
            return "the tiles of a stack are not known on the host"
        return super().refusal(problem)

    def _shares_tiles(self, k: int) -> bool:
        return k >= 2 * _LEAST_SHARED_K

    def trial_sms(self, sms: int) -> tuple[int, ...]:
        """A few tiles are all shared on many SMs, and all whole on one."""
        return 128, 1

    def schedule(self, tiles: int, clusters: int, k: int) -> Schedule:
        steps, shared = ceil_div(k, self.step), tiles % clusters
        least = max(ceil_div(_LEAST_SHARED_K, self.step), ceil_div(steps, _MOST_PARTS))
        share = max(ceil_div(shared * steps, clusters), least)
        most = min(steps - least, steps * _FULLEST_SHARED_WAVE)
        if not (shared and self._shares_tiles(k)) or share > most:
            return super().schedule(tiles, clusters, k)
        busy = clusters if tiles > clusters else ceil_div(shared * steps, share)
        return Schedule(busy, tiles - shared, shared, share)
