"""Running the command line as a user does."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

COMMAND = [sys.executable, "-m", "streamrl"]


def arguments(words, settings):
    return [*COMMAND, *map(str, words), *(f"--set={key.replace('__', '.')}={value}" for key, value in settings.items())]


def streamrl(*words, code=0, cwd=None, **settings):
    result = subprocess.run(arguments(words, settings), capture_output=True, text=True, cwd=cwd)
    assert result.returncode == code, result.stdout + result.stderr
    return result


def report(*words):
    return json.loads(streamrl(*words, "--json").stdout)


@contextmanager
def started(*words, **settings):
    process = subprocess.Popen(arguments(words, settings), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        process.stdout.close()


def ask_sqlite(run, statement):
    """No rows until the run has made its tables."""
    try:
        with closing(sqlite3.connect(f"file:{run / 'store.db'}?mode=ro", uri=True)) as connection:
            return connection.execute(statement).fetchall()
    except sqlite3.OperationalError:
        return []
