#!/usr/bin/env bash
# Installs everything and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
tools/install.sh
exec .venv/bin/python -m pytest "$@"
