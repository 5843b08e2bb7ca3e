#!/usr/bin/env bash
# Installs everything and trains a small Llama on two ranks. Arguments override keys of configs/demo.yaml.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
tools/install.sh

# The text is Python's language reference, which ships with the interpreter.
mkdir -p runs
.venv/bin/python -X utf8 -c 'from pydoc_data.topics import topics; print(*topics.values(), sep="\n")' >runs/demo.txt

layout=()
if .venv/bin/python -m pip show --quiet paddlepaddle-gpu >/dev/null 2>&1; then
    layout=(--bf16 true)
    if (($(nvidia-smi -L | grep -c '^GPU') < 2)); then
        layout+=(--sep_parallel_size 1)
    fi
fi
exec .venv/bin/python -m paddle_seqpar train configs/demo.yaml ${layout[@]+"${layout[@]}"} "$@"
