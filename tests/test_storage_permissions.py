"""Files in shared storage have the permissions that the umask gives, so that a colleague can resume from them."""

import os
import stat

import pytest
import torch

from raybench.storage.stores import Directory
from raybench.training import checkpoints


@pytest.mark.parametrize("umask", [0o002, 0o027, 0o077], ids=oct)
def test_checkpoints_and_copied_files_follow_the_umask(umask, tmp_path):
    private = tmp_path / "private"
    private.touch(0o600)
    storage = Directory(tmp_path / "shared")
    before = os.umask(umask)
    try:
        with storage.writing("checkpoints/one.safetensors") as path:
            checkpoints.save({"weights": torch.ones(2)}, path)
        storage.store(private, "models/best/model.safetensors")
    finally:
        os.umask(before)

    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in storage.root.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}
