import json
import subprocess
import sys
from pathlib import Path


def test_the_gpu_script_runs_in_its_tiny_mode():
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    results = {
        name: row for line in output.splitlines() if line.startswith('{"') for name, row in json.loads(line).items()
    }
    assert results.keys() == {"parity", "parity_when_recomputing", "learner", "judge", "trl"}
    assert results["parity"]["ok"]
    assert results["judge"]["ok"]
