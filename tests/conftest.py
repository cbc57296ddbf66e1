import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (or whatever else runs would starve the workers)
for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "RAYBENCH_STORAGE", "RAYBENCH_DISK"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The tests that start processes take longest, so they go first, and the rest run beside them."""
    items.sort(key=lambda item: item.path.name not in ("test_ray_private.py", "test_workers.py"))
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.nice(19)  # Ray lowers its workers' priority, and the other tests would starve them


@pytest.fixture(scope="session")
def corpora():
    """The folder of real corpora that docs/development.md describes."""
    if not (path := os.environ.get("RAYBENCH_TEST_CORPORA")):
        pytest.skip("set RAYBENCH_TEST_CORPORA to a folder of real corpora")
    return Path(path)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["RAYBENCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def one_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny_t5(tmp_path_factory):
    from helpers import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-t5"), "t5")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from small_causal import save_causal

    return save_causal(tmp_path_factory.mktemp("tiny-llama"), "llama")


@pytest.fixture(params=["lstm", "t5"])
def model(request):
    """The spec's model section, for each family."""
    if request.param == "t5":
        return {"family": "t5", "pretrained": str(request.getfixturevalue("tiny_t5"))}
    return {"family": "lstm", "units": 16, "layers": 2, "encoder": "bi", "attention": "scaled_luong"}
