"""The branches that only a TPU host takes. Each test has a process of its own, which can open XLA only once."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch


@pytest.fixture
def host(one_chip, tmp_path):
    """Returns a function that opens `workers` of a host's four chips, of which the runtime makes `devices` devices."""
    for chip in range(4):
        (tmp_path / str(chip)).mkdir()
        (tmp_path / str(chip) / "vendor").write_text("0x1ae0\n")
        (tmp_path / str(chip) / "device").write_text("0x005e\n")

    def open_tpu(workers, devices, **variables):
        defaults = {"PJRT_DEVICE": None, "CPU_NUM_DEVICES": str(devices), "TPU_LIBRARY_PATH": "never-loaded.so"}
        environment = {name: value for name, value in (os.environ | defaults | variables).items() if value is not None}
        arguments = [sys.executable, Path(__file__).with_name("pretended_tpu.py"), tmp_path, str(workers)]
        done = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return open_tpu


def test_four_chips_are_described_and_share_the_rows(host):
    opened = host(workers=4, devices=4)
    assert (opened["count"], opened["total"]) == (4, sum(range(32)))
    assert opened["described"].startswith("TPU v4 x 4,")
    assert opened["environment"]["ENABLE_RUNTIME_UPTIME_TELEMETRY"] == "0"


def test_a_process_takes_only_as_many_of_the_visible_chips_as_it_needs(host):
    opened = host(workers=1, devices=1, TPU_VISIBLE_CHIPS="2,3", TPU_ACCELERATOR_TYPE="v5litepod-16")
    assert opened["count"] == 2 and opened["described"].startswith("TPU v5litepod x 1,")
    names = "TPU_VISIBLE_CHIPS", "TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS", "TPU_WORKER_HOSTNAMES"
    assert [opened["environment"][name] for name in names] == ["2", "1,1,1", "1,1,1", "localhost"]


def test_chips_of_two_devices_each_use_all_of_them(host):
    opened = host(workers=2, devices=4, TPU_ACCELERATOR_TYPE="v3-8")
    assert opened["total"] == sum(range(32)) and opened["described"].startswith("TPU v3 x 4,")
    assert opened["environment"]["TPU_VISIBLE_CHIPS"] == "0,1"


def test_a_tpu_of_unknown_type_is_refused_with_the_remedy(host):
    assert "TPU_ACCELERATOR_TYPE, such as" in host(workers=1, devices=1, TPU_ACCELERATOR_TYPE=None)["refused"]


@pytest.mark.skipif(find_spec("libtpu") is not None, reason="libtpu is installed")
def test_a_missing_libtpu_is_refused_with_the_remedy(host):
    assert "libtpu, is missing" in host(workers=1, devices=1, TPU_LIBRARY_PATH=None)["refused"]


def test_a_program_that_fails_to_compile_restarts_the_slot_and_a_bad_hyperparameter_does_not(one_chip, xla):
    import torch_xla

    weight = torch.ones(2, device=xla.device)
    pending = torch_xla._XLAC._xla_custom_call([weight], "no_such_kernel", [[2]], [torch.float32], False, "", 0, {})
    with pytest.raises(ValueError, match="custom-call") as failure:
        xla.synchronize()
    assert xla.may_be_faulted(failure.value)
    with pytest.raises(RuntimeError):  # this is why the process can't go on
        pending.pop().cpu()

    with pytest.raises(ValueError, match="learning rate") as failure:
        torch.optim.Adam([weight], lr=-1)
    assert not xla.may_be_faulted(failure.value)
