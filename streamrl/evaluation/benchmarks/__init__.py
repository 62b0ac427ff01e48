"""The benchmarks, by name."""

from typing import Any

from streamrl.errors import FatalError, suggest
from streamrl.evaluation.benchmark import Benchmark
from streamrl.evaluation.benchmarks import advancedif, followbench, heldout, ifeval, infobench, multichallenge

BENCHMARKS: dict[str, Benchmark[Any]] = {
    module.BENCHMARK.name: module.BENCHMARK
    for module in (followbench, advancedif, infobench, ifeval, multichallenge, heldout)
}


def find_benchmark(name: str) -> Benchmark[Any]:
    if name.lower() not in BENCHMARKS:
        raise FatalError(f"unknown benchmark {name}; {suggest(name.lower(), BENCHMARKS)}")
    return BENCHMARKS[name.lower()]
