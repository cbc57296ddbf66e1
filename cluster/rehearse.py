"""Sets up a folder as Ray would a worker's home, by a cluster file's own mounts and commands. It starts no Ray.

python cluster/rehearse.py cluster/tpu.yaml /tmp/node 'raybench --help'
"""

import argparse
import os
import shutil
import subprocess
from pathlib import Path

from ray.autoscaler._private.command_runner import _with_interactive
from ray.autoscaler._private.util import prepare_config

from raybench.spec import yaml

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="a cluster file")
    parser.add_argument("home", type=Path, help="a folder for the node's home")
    parser.add_argument("commands", nargs="*", help="to run there afterwards, in the shell that `ray submit` opens")
    arguments = parser.parse_args()
    config, home = prepare_config(yaml.read(arguments.file)[0]), arguments.home.absolute()

    for remote, local in config["file_mounts"].items():
        there = home / remote.removeprefix("~/")
        there.parent.mkdir(parents=True, exist_ok=True)
        if Path(local).is_dir():
            shutil.copytree(local, there, ignore=shutil.ignore_patterns(*config["rsync_exclude"]), dirs_exist_ok=True)
        else:
            shutil.copy(local, there)

    # A new login has none of this environment's Python.
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV", "XDG_"))}
    environment = kept | {"HOME": str(home), "PATH": "/usr/local/bin:/usr/bin:/bin"}
    for command in [*config["initialization_commands"], *config["worker_setup_commands"], *arguments.commands]:
        subprocess.run(" ".join(_with_interactive(command)), shell=True, cwd=home, env=environment, check=True)
