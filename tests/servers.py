"""Real NATS and PostgreSQL servers on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg

from streamrl.cli.processes import is_listening
from streamrl.cli.supervisor import find_nats_server


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=60, every=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(every)
    return result


class Nats:
    def __init__(self, folder, *options):
        self.folder, self.options, self.port = folder, options, free_port()
        self.url = f"nats://127.0.0.1:{self.port}"

    def __enter__(self):
        command = [find_nats_server(), "-js", "-a", "127.0.0.1", "-p", str(self.port), "-sd", self.folder]
        self.process = subprocess.Popen([*command, *self.options], stderr=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.port))
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def restart(self, wipe=False):
        self.__exit__()
        if wipe:
            shutil.rmtree(self.folder)
        self.__enter__()


class Postgres:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None) or shutil.which("initdb")
        self.programs = Path(initdb).parent
        # PostgreSQL refuses to run as root.
        self.options = {"user": "postgres" if os.geteuid() == 0 else None, "cwd": folder}
        if self.options["user"]:
            shutil.chown(folder, "postgres")
        arguments = [initdb, "-D", "data", "-U", "tester", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(arguments, check=True, capture_output=True, **self.options)

    def url(self, database):
        return f"postgresql://tester@127.0.0.1:{self.port}/{database}"

    def start(self):
        command = [self.programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self.options)
        ready = [self.programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        wait_until(lambda: subprocess.run(ready).returncode == 0)

    def stop(self):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def new_database(self):
        name = f"test_{os.urandom(6).hex()}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)


@contextmanager
def running_postgres():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(folder)
        server.start()
        try:
            yield server
        finally:
            server.stop()
