"""Time and peak memory to check a million rows, and to import them into a run's store."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from streamrl.data import read_prompts

OPEN_RUN = """
import sys
from streamrl.config_files import load_config
from streamrl.workers.run import open_run
print(len(open_run(load_config("smoke", sys.argv[1:])).plan.prompt_ids), "prompts in the store")
"""


def measure(name, *arguments):
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"{name}: {wall:.1f} s, {cpu:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MiB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="Real prompts, which are numbered and repeated.")
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    texts = itertools.cycle(prompt.messages[-1].content for prompt in read_prompts(options.prompts).values())
    with TemporaryDirectory() as folder:
        with (data := Path(folder, "rows.jsonl")).open("w") as file:
            file.writelines(json.dumps({"prompt": f"{number}. {next(texts)}"}) + "\n" for number in range(options.rows))
        print(f"{options.rows:,} rows, {data.stat().st_size / 1e6:.0f} MB", flush=True)
        measure("check", "-m", "streamrl", "data", "check", data)
        settings = ["-c", OPEN_RUN, f"data.path={data}", "data.max_prompt_tokens=8192"]
        measure("import a sample", *settings, f"run.dir={folder}/sample", "data.limit=4000")
        measure("import all", *settings, f"run.dir={folder}/all", "data.limit=")


if __name__ == "__main__":
    main()
