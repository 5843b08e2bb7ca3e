#!/usr/bin/env bash
# Runs the tests that need the real PaddleFormers, on CPU ranks. Arguments go to pytest.
# Its pins clash with those of .venv, so it gets an environment of its own, in PADDLEFORMERS_VENV.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

venv=${PADDLEFORMERS_VENV:-.venv/paddleformers}
pip() { "$venv/bin/python" -m pip --quiet --disable-pip-version-check "$@"; }

if [[ ! -f $venv/installed ]]; then
    echo "Installing PaddleFormers into $venv" >&2
    "${PYTHON:-python3}" -m venv "$venv"
    ours='import configparser as c; s = c.ConfigParser(); s.read("setup.cfg"); print(s["options"]["install_requires"])'
    "$venv/bin/python" -c "$ours" >"$venv/requirements.txt"
    pip install --requirement "$venv/requirements.txt" 'paddlepaddle>=3.3,<3.4' paddleformers==1.2.0 pytest hypothesis
    # It holds NumPy below 2, where newer releases of pyarrow fail on import. Pip cannot resolve this in one step.
    pip install 'pyarrow==22.*' 'datasets<5.1'
    touch "$venv/installed"
fi
PYTHONPATH=$PWD exec "$venv/bin/python" -m pytest -m paddleformers tests/integrations "$@"
