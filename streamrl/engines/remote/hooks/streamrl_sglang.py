"""Starts SGLang with its key, which it takes only as an argument, kept out of `ps`. It runs in SGLang's environment."""

import os
import runpy
import sys

if __name__ == "__main__":
    key = os.environ["STREAMRL_SERVER_KEY"]
    os.environ["SGLANG_ADMIN_API_KEY"] = os.environ.get("SGLANG_ADMIN_API_KEY") or key
    sys.argv.append(f"--api-key={key}")
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
