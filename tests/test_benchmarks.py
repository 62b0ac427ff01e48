import json

import pytest

from benchmarks.gpu.__main__ import SECTIONS, main


@pytest.mark.slow
def test_the_gpu_script_runs_in_its_tiny_mode(capsys):
    assert not main(["--tiny"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith('{"')]
    results = {name: row for line in lines for name, row in line.items()}
    assert all(results[name]["ok"] for name in SECTIONS if name != "trl")
    assert results["trl"]["seconds"] > 0
