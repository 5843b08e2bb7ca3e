#!/usr/bin/env bash
# Makes .venv and installs the checkout into it, with the native kernel. Does nothing when it is up to date.
# PYTHON names the interpreter for a new .venv. PADDLE_DEVICE=cpu or gpu overrides the choice of Paddle's build,
# and PADDLE_GPU_INDEX the index that the GPU build comes from.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

gpu_index=${PADDLE_GPU_INDEX:-https://www.paddlepaddle.org.cn/packages/stable/cu126/}
device=${PADDLE_DEVICE:-$(nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)}
stamp=.venv/installed
inputs=$(find setup.cfg setup.py paddle_seqpar -type f \
    \( -name 'setup.*' -o -name '*.cpp' -o -name '*.cc' -o -name '*.h' \) | sort | xargs cat | cksum)
wanted="$PWD $device $inputs"

if [[ -x .venv/bin/python && -f $stamp && $(<"$stamp") == "$wanted" ]]; then
    exit 0
fi

if [[ ! -x .venv/bin/pip ]]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 13))'; then
        echo "error: Python 3.10 to 3.13 is needed; name one with PYTHON=/path/to/python" >&2
        exit 1
    fi
    "$python" -m venv .venv
fi

pip() { .venv/bin/python -m pip --quiet --disable-pip-version-check "$@"; }
installed() { pip show "$1" >/dev/null 2>&1; }
remove() { if installed "$1"; then pip uninstall --yes "$1"; fi; }

echo "Installing into .venv, and building the native kernel" >&2
# Both of Paddle's builds provide the module `paddle`, so only one may be installed.
if [[ $device == gpu ]] && ! installed paddlepaddle-gpu; then
    if pip download --no-deps --retries 1 --dest .venv/wheels --index-url "$gpu_index" 'paddlepaddle-gpu>=3.3,<3.4'; then
        remove paddlepaddle
        pip install --index-url "$gpu_index" .venv/wheels/paddlepaddle_gpu-*.whl
    elif [[ -z ${PADDLE_DEVICE:-} ]]; then
        echo "warning: Paddle's GPU build could not be fetched from $gpu_index, so this runs on the CPU." \
            "Set PADDLE_DEVICE=gpu and delete $stamp to try again." >&2
        device=cpu
    else
        exit 1
    fi
    rm -rf .venv/wheels
fi
if [[ $device == cpu ]]; then
    remove paddlepaddle-gpu
fi
pip install --editable ".[$device,hub,tensorboard,test]"
# Where PYTHONDONTWRITEBYTECODE is set, every rank that starts would otherwise compile the package again.
.venv/bin/python -m compileall -q paddle_seqpar
echo "$wanted" >"$stamp"
