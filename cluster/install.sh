#!/usr/bin/env bash
# install.sh CONSTRAINTS EXTRAS [NAME=VALUE]...
#
# Gives a node of a cluster the same Python and libraries as every other, which Ray insists on, in ~/raybench-env.
# New shells then use them, and have these variables. It needs python3 from 3.10 up, with pip, and no root.
# It takes up to 9 GB. To uninstall, remove ~/raybench-env, ~/raybench-source and the line that it adds to ~/.bashrc.
set -euo pipefail

constraints=$1 extras=$2
shift 2
python_version=3.11.17
source=$(cd "$(dirname "$0")/.." && pwd)
env=~/raybench-env

mkdir -p "$env"
exec 9>"$env/lock" && flock 9 # machines may share a home folder
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The TPU image's Python is too old, so Python comes from conda-forge, by rattler. uv then installs the libraries
# much faster than pip would, while the machine is being paid for.
python3 -m pip install --quiet --target "$scratch/tools" py-rattler==0.30.0 uv==0.13.15
uv=$scratch/tools/bin/uv

if [ "$("$env/venv/bin/python" --version 2>/dev/null)" != "Python $python_version" ]; then
  rm -rf "$env/python" "$env/venv"
  PYTHONPATH=$scratch/tools python3 - "$python_version" "$env/python" <<'PYTHON'
import asyncio, sys, rattler

async def install(version, folder):
    system = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], [f"python=={version}"], virtual_packages=system)
    await rattler.install(packages, folder, show_progress=False)

asyncio.run(install(*sys.argv[1:]))
PYTHON
  # This keeps the other programs that came with Python, such as openssl, off the PATH.
  "$env/python/bin/python" -m venv "$env/venv"
fi

# torch-xla links Python's library, and looks for it on the loader's path. ssh must not find Python's OpenSSL there.
mkdir -p "$env/lib" && ln -sf "$env"/python/lib/libpython3.*.so.* "$env/lib/"

# A build leaves files in its folder, and the head would send those on to every worker.
cp -r "$source" "$scratch/source"
"$uv" pip install --python "$env/venv/bin/python" --constraint "$source/$constraints" \
  --reinstall-package raybench "$scratch/source[$extras]"

# Ray runs every command, and so the script of `ray submit`, in a shell that has read ~/.bashrc.
{
  printf 'export %q\n' RAY_AUTH_MODE=token "$@"
  echo 'export LD_LIBRARY_PATH=~/raybench-env/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}'
  echo '. ~/raybench-env/venv/bin/activate'
} >"$env/activate"
grep -qsxF '. ~/raybench-env/activate' ~/.bashrc || printf '\n. ~/raybench-env/activate\n' >>~/.bashrc
