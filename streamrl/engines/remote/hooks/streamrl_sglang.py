"""Starts SGLang with its key, which it takes only as an argument, kept out of `ps`. It runs in SGLang's environment."""

import os
import runpy
import secrets
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    key = os.environ["STREAMRL_SERVER_KEY"]
    os.environ["SGLANG_ADMIN_API_KEY"] = os.environ.get("SGLANG_ADMIN_API_KEY") or key
    # Its ranks meet in a file, and not on a port that listens on every interface. Each start needs a new one.
    rendezvous = Path(tempfile.gettempdir(), f"streamrl-sglang-{secrets.token_hex(8)}")
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = rendezvous.as_uri()
    sys.argv.append(f"--api-key={key}")
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
