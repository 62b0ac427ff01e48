#!/bin/sh
# Install the servers that the tests start for themselves, where they are missing.
set -e
PATH="$PATH:/usr/sbin"
missing=
command -v nats-server >/dev/null || missing="nats-server"
ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || command -v initdb >/dev/null || missing="$missing postgresql"
[ -n "$missing" ] || exit 0

if command -v apt-get >/dev/null; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing
else
    echo "The tests need these on PATH: $missing" >&2
    exit 1
fi
