"""Proving which weights a server holds, from its log-probs on a fixed text."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import msgspec

PROBE_FILE = "probe.json"
PROBE_TEXT = (
    "Plan a quiet afternoon by the harbour. Bring 3 things: a map, some bread, and patience. If it rains, "
    "visit the old lighthouse instead; its keeper explains the tides in under fifty words.\n\n"
    "1. Check the ferry times.\n2. Thank whoever helps you.\n\nIn short, start early and keep it simple!"
)

FP32_NOISE = 1e-4
NOISE_MULTIPLE = 4
EARLIER_VERSIONS = 4


class ProbeError(Exception):
    pass


class Probe(msgspec.Struct, frozen=True):
    version: int
    token_ids: list[int]
    logprobs: list[float]
    """Of every token but the first, under the published copy."""
    fp32: bool
    bf16_noise: float
    """The distance between this model's log-probs in bf16 and in fp32."""
    earlier: dict[int, list[float]] = {}

    @classmethod
    def read(cls, folder: Path) -> "Probe":
        return msgspec.json.decode((folder / PROBE_FILE).read_bytes(), type=Probe)

    def write(self, folder: Path) -> None:
        (folder / PROBE_FILE).write_bytes(msgspec.json.encode(self))

    def after(self, previous: "Probe") -> "Probe":
        """This probe, able to recognise the last few versions, and the start to which a restarted server returns."""
        known = previous.earlier | {previous.version: previous.logprobs}
        recent = {v: logprobs for v, logprobs in known.items() if v == 0 or v >= self.version - EARLIER_VERSIONS}
        return msgspec.structs.replace(self, earlier=recent)

    def matches_in_fp32(self, observed: Sequence[float]) -> bool:
        return self.fp32 and distance(observed, self.logprobs) < FP32_NOISE

    def check(self, observed: Sequence[float], *, fp32: bool) -> bool:
        """Raises unless `observed` fits this version. Returns whether it also rules out every earlier one."""
        noise = FP32_NOISE if fp32 and self.fp32 else max(self.bf16_noise, FP32_NOISE)
        gap = distance(observed, self.logprobs)
        rivals = {version: distance(observed, logprobs) for version, logprobs in self.earlier.items()}
        nearest = min(rivals, key=rivals.__getitem__, default=None)
        if nearest is not None and gap > FP32_NOISE and 2 * rivals[nearest] < gap:
            raise ProbeError(f"its log-probs are those of version {nearest}")
        if not gap <= NOISE_MULTIPLE * noise:
            raise ProbeError(f"its log-probs are {gap:.2g} from the published weights', where noise is {noise:.2g}")
        return all(rival > max(2 * gap, FP32_NOISE) for rival in rivals.values())


def distance(first: Sequence[float], second: Sequence[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(first, second, strict=True)) if len(first) == len(second) else math.inf
