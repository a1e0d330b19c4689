#!/usr/bin/env bash
# Runs Windows' own Python and torch under Wine, with these arguments. It needs x86-64 Linux,
# wine and micromamba, and sets up build/windows on first use.
set -euo pipefail
cd "$(dirname "$0")/.."
site=$PWD/build/windows
export WINEPREFIX=$site/prefix WINEDEBUG=-all
export KMP_AFFINITY=disabled  # Wine cannot bind Intel's OpenMP threads.
export WINEDLLOVERRIDES='msvcp140,ucrtbase,vcruntime140,vcruntime140_1=n,b;winedbg.exe=d'

# Wine's Python starts only if its three streams are pipes.
piped() { : | "$@" 2>&1 | cat; }

if [ ! -e "$site/complete" ]; then
  rm -rf "$site"
  micromamba create --yes --quiet --prefix "$site/python" --platform win-64 -c conda-forge python=3.12
  rm "$site/python/DLLs/_wmi.pyd"  # It crashes Wine 8, and Python does without it.
  # pip reads markers as this machine's, and would add torch's CUDA packages for Linux.
  install=(python3 -m pip install --quiet --no-compile --only-binary :all: --platform win_amd64
    --python-version 3.12 --target "$site/python/Lib/site-packages")
  "${install[@]}" --no-deps torch==2.14.1
  "${install[@]}" colorama expecttest filelock fsspec hypothesis jinja2 networkx numpy pytest \
    pytest-xdist setuptools sympy typing_extensions
  # Wine 8 lacks the call behind os.getppid(), which a DataLoader's worker makes.
  echo 'import os; os.getppid = lambda: __import__("multiprocessing").parent_process().pid' \
    >"$site/python/Lib/site-packages/parent.pth"
  piped wine winecfg -v win10
  touch "$site/complete"
fi
PYTHONPATH="Z:$PWD" piped wine "$site/python/python.exe" "$@"
