#!/usr/bin/env bash
# Installs everything and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
tools/install.sh
# Two workers, as many tests use one core. A file stays with one worker, which keeps its ranks and fixtures.
(($#)) || set -- --numprocesses 2 --dist loadfile
exec .venv/bin/python -m pytest "$@"
