"""These run on XLA's CPU device. A process can't leave SPMD mode, so `--chips` holds for a whole run of pytest."""

import os

import pytest

os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="4", TPU_SKIP_MDS_QUERY="1")
# With these, Ray asks no metadata server about the chips that it is told of.
os.environ.update(TPU_NAME="pretended", TPU_WORKER_ID="0", TPU_ACCELERATOR_TYPE="v4-8", TPU_TOPOLOGY="2x2x1")


def pytest_addoption(parser):
    parser.addoption("--chips", type=int, default=1, choices=(1, 4), help="that share each batch")


@pytest.fixture(scope="session")
def chips(request):
    return request.config.getoption("--chips")


@pytest.fixture(scope="session")
def xla(chips):
    from raybench.spec.resources import Resources
    from raybench.training.devices import open_place

    return open_place("tpu", Resources(workers=chips))


@pytest.fixture
def one_chip(chips):
    if chips > 1:
        pytest.skip("the number of chips is nothing to it")


@pytest.fixture(params=["lstm", "t5"])
def small(request):
    """Overrides for each family, without dropout. The LSTM's texts are short, since it compiles every position."""
    if request.param == "t5":
        return {"model": {"family": "t5", "pretrained": str(request.getfixturevalue("tiny_t5")), "dropout": 0}}
    lstm = {"family": "lstm", "units": 12, "layers": 1, "encoder": "uni", "attention": "scaled_luong", "dropout": 0}
    return {"model": lstm | {"max_source_tokens": 7, "max_target_tokens": 7}}
