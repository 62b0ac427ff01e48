"""The token tree: sequences packed so that each shared prefix is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int64]


@dataclass(frozen=True)
class Segment:
    """A run of tokens without a fork. It sees its ancestors, itself causally, and nothing else."""

    length: int
    ancestors: tuple[int, ...]


@dataclass(frozen=True)
class TokenTree:
    tokens: Tokens
    positions: Tokens
    segments: list[Segment]
    paths: list[Tokens]
    """For each sequence, where its tokens lie in `tokens`."""


def build_tree(sequences: Sequence[Sequence[int]]) -> TokenTree:
    arrays = [np.asarray(sequence, dtype=np.int64) for sequence in sequences]
    paths = [np.empty_like(array) for array in arrays]
    segments: list[Segment] = []
    tokens, positions = [], []
    packed = 0
    forks: list[tuple[list[int], int, tuple[int, ...]]] = [(list(range(len(arrays))), 0, ())]
    while forks:
        members, start, ancestors = forks.pop()
        branches: dict[int, list[int]] = {}
        for member in members:
            if len(arrays[member]) > start:
                branches.setdefault(arrays[member][start], []).append(member)
        for branch in branches.values():
            leader = arrays[branch[0]][start:]
            length = min(_common_length(leader, arrays[member][start:]) for member in branch)
            for member in branch:
                paths[member][start : start + length] = np.arange(packed, packed + length)
            forks.append((branch, start + length, (*ancestors, len(segments))))
            segments.append(Segment(length, ancestors))
            tokens.append(leader[:length])
            positions.append(np.arange(start, start + length))
            packed += length
    return TokenTree(np.concatenate(tokens), np.concatenate(positions), segments, paths)


def split_by_budget(sequences: Sequence[Sequence[int]], budget: int) -> Iterator[slice]:
    """Runs of neighbours whose tree has at most `budget` tokens. A longer sequence goes alone."""
    start, used = 0, 0
    previous = np.empty(0, dtype=np.int64)
    for index, sequence in enumerate(sequences):
        current = np.asarray(sequence, dtype=np.int64)
        used += len(current) - _common_length(previous, current)
        if used > budget and index > start:
            yield slice(start, index)
            start, used = index, len(current)
        previous = current
    if sequences:
        yield slice(start, len(sequences))


def _common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
