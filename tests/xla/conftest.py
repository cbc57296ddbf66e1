"""These run on XLA's CPU device. A process can't leave SPMD mode, so `--chips` holds for a whole run of pytest."""

import os

import pytest

os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="4", TPU_SKIP_MDS_QUERY="1")
# With these, Ray asks no metadata server about the chips that it is told of.
os.environ.update(TPU_NAME="pretended", TPU_WORKER_ID="0", TPU_ACCELERATOR_TYPE="v4-8", TPU_TOPOLOGY="2x2x1")
# The programs run a few times each, so their compilation is most of the tests' time.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"


def pytest_addoption(parser):
    parser.addoption("--chips", type=int, default=1, choices=(1, 4), help="that share each batch")


@pytest.fixture(scope="session")
def chips(request):
    return request.config.getoption("--chips")


@pytest.fixture(scope="session")
def xla(chips):
    from raybench.spec.resources import Resources
    from raybench.training.accelerators import open_accelerator

    return open_accelerator("tpu", Resources(workers=chips))


@pytest.fixture(autouse=True)
def packing_unchecked(monkeypatch):
    """Has packing pass without its self-check, which compiles programs, and whose fall-back would hide a mistake."""
    from raybench.training.micro_batches import MicroBatcher

    def succeed(batcher, *_):
        batcher.packing.succeed()
        return True

    monkeypatch.setattr(MicroBatcher, "_compare", succeed)


@pytest.fixture
def one_chip(chips):
    if chips > 1:
        pytest.skip("the number of chips is nothing to it")


@pytest.fixture
def small_t5(tiny_t5):
    return {"model": {"family": "t5", "pretrained": str(tiny_t5), "dropout": 0}}


@pytest.fixture
def small_lstm():
    """Its texts are short, since each position is compiled."""
    lstm = {"family": "lstm", "units": 12, "layers": 1, "encoder": "uni", "attention": "scaled_luong", "dropout": 0}
    return {"model": lstm | {"max_source_tokens": 7, "max_target_tokens": 7}}


@pytest.fixture
def small_llama(tiny_llama):
    return {"model": {"family": "causal", "pretrained": str(tiny_llama)}}


@pytest.fixture(params=["small_lstm", "small_t5", "small_llama"])
def small(request):
    """Overrides for each family, without dropout."""
    return request.getfixturevalue(request.param)
