"""CUDA, against the CPU and against plain versions of itself. Every test skips without a GPU."""

import pytest
import torch
from helpers import command, model_and_recipe
from process_groups import UNEVEN, in_process_group, outcome
from torch import distributed

from raybench import fast_paths
from raybench.engine.doctor import node_checks
from raybench.errors import BadSpec
from raybench.optimizers.registry import OPTIMIZERS
from raybench.spec.model import Generate
from raybench.spec.resources import Resources
from raybench.training import checkpoints
from raybench.training.accelerators import open_accelerator
from raybench.training.graphs import REPLAY
from raybench.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PRECISIONS = ["fp32", "bf16"]
LSTM = {"family": "lstm", "units": 16, "layers": 2, "encoder": "bi", "attention": "scaled_luong"}
FUSED = [name for name, method in OPTIMIZERS.items() if method.constants.get("fused")]


def gpu(precision="fp32", rank=0, workers=1, **resources):
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("the card has no bf16")
    return open_accelerator("cuda", Resources(precision=precision, **resources), rank, workers)


@pytest.fixture(autouse=True)
def whole_card():
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def allow(more_bytes):
    """torch's allocator then fails as it does on a full card."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more_bytes) / total)


def first_gradient(model_and_data, recipe):
    training = Trainer(model_and_data, recipe)
    training.train(1)
    return torch.cat([parameter.grad.flatten().cpu() for parameter in training.parameters])


def distance(found, reference):
    return float((found - reference).norm() / reference.norm())


def test_fp32_gives_the_cpus_training(model):
    overrides = UNEVEN | {"model": model | {"dropout": 0}}
    on_gpu, on_cpu = outcome(*model_and_recipe(overrides, gpu())), outcome(*model_and_recipe(overrides))
    torch.testing.assert_close(on_gpu, on_cpu, rtol=1e-4, atol=1e-5)


def test_fp32_is_not_tf32():
    overrides = {"model": LSTM | {"units": 256, "dropout": 0}, "train.batch_size": 64}
    on_cpu = first_gradient(*model_and_recipe(overrides))
    assert distance(first_gradient(*model_and_recipe(overrides, gpu())), on_cpu) < 1e-5  # TF32 is at about 3e-4


def test_an_lstm_stays_in_fp32(caplog):
    overrides = {"model": LSTM | {"dropout": 0}}
    exact, asked = (model_and_recipe(overrides, gpu(precision)) for precision in PRECISIONS)
    assert distance(first_gradient(*asked), first_gradient(*exact)) < 1e-6
    assert asked[0].accelerator.describe().endswith("fp32") and "always trains in fp32" in caplog.text


def test_bf16_is_close_and_leaves_weights_state_and_evaluation_in_fp32(tiny_t5):
    overrides = {"model": {"family": "t5", "pretrained": str(tiny_t5), "dropout": 0}}
    (exact, _), (rounded, recipe) = (model_and_recipe(overrides, gpu(precision)) for precision in PRECISIONS)
    assert 1e-5 < distance(first_gradient(rounded, recipe), first_gradient(exact, recipe)) < 5e-2

    kinds = set()
    for module in rounded.model.modules():
        module.register_forward_hook(lambda module, inputs, output: kinds.add(getattr(output, "dtype", None)))
    training = Trainer(rounded, recipe)
    training.train(3)
    assert kinds - {None} == {torch.float32, torch.bfloat16}
    assert {tensor.dtype for tensor in checkpoints.flatten(training.state_dict())[1].values()} == {torch.float32}
    kinds.clear()
    training.evaluate(recipe.metrics)
    assert kinds - {None} == {torch.float32}


def test_a_step_has_the_dropout_masks_of_its_seed(model):
    model_and_data, recipe = model_and_recipe({"model": model | {"dropout": 0.3}}, gpu())
    first = first_gradient(model_and_data, recipe)
    torch.manual_seed(12345)
    assert distance(first_gradient(model_and_data, recipe), first) < 1e-5


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_optimizer_equals_the_plain_one(name):
    model_and_data, recipe = model_and_recipe(
        {"optimizers": name, "model.dropout": 0, "train.schedule": "linear"}, gpu()
    )

    def trained(fused):
        training = Trainer(model_and_data, recipe.with_params({"lr": 0.01}))
        assert training.optimizer.defaults["fused"]
        training.optimizer.param_groups[0].update(fused=fused, foreach=False)
        training.train(5)
        return training.evaluated_weights()

    torch.testing.assert_close(trained(True), trained(False), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_learns_and_its_checkpoint_goes_on_on_either_device(name, model, tmp_path):
    overrides = {"data.limit.train": 24, "model": model | {"dropout": 0}, "optimizers": name, "train.steps": 40}
    model_and_data, recipe = model_and_recipe(overrides, gpu("auto"))
    recipe = recipe.with_params({"lr": OPTIMIZERS[name].space["lr"].at(0.5 if name == "prodigy" else 0.7)})

    def loss_at(training, step):
        training.train(step)
        return training.evaluate(recipe.metrics[:1]).scores["loss"]

    training = Trainer(model_and_data, recipe)
    untrained, *later = (loss_at(training, step) for step in (0, 12, 24, 36))
    assert min(later) < untrained - 0.02

    checkpoints.save(training.state_dict(), tmp_path / "paused")
    expected = loss_at(training, 37)
    for other in model_and_recipe(overrides)[0], model_and_data:
        resumed = Trainer(other, recipe)
        resumed.load_state_dict(checkpoints.load(tmp_path / "paused"))
        assert loss_at(resumed, 36) == pytest.approx(later[-1], rel=1e-4)
        assert loss_at(resumed, 37) == pytest.approx(expected, rel=2e-2)


@pytest.mark.parametrize(
    ("family", "precision"), [("t5", "fp32"), ("t5", "bf16"), ("standard", "auto"), ("gnmt", "auto")]
)
def test_a_step_never_waits_for_the_card(family, precision, tiny_t5):
    model = {"family": "t5", "pretrained": str(tiny_t5)} if family == "t5" else LSTM | {"architecture": family}
    overrides = {"model": model, "train": {"steps": 9, "batch_size": 8, "evals": 1, "schedule": "linear"}}
    model_and_data, recipe = model_and_recipe(overrides, gpu(precision, micro_batch_tokens=100))
    Trainer(model_and_data, recipe).train(4)  # a shape's first batch waits, to capture and check its graph
    training = Trainer(model_and_data, recipe)
    training.train(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        training.train(4)
        assert model_and_data.accelerator.graphs.path.is_on
        with pytest.raises(RuntimeError, match="synchronizing"):
            training.parameters[0].sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_time_that_the_card_lags_behind_counts_as_training():
    model_and_data, recipe = model_and_recipe({"train.evals": 1}, gpu())
    training = Trainer(model_and_data, recipe)
    training.train(2)
    before = training.evaluate(recipe.metrics[:1]).train_seconds
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.cuda._sleep(2 * 10**9)  # cycles
    end.record()
    assert training.evaluate(recipe.metrics[:1]).train_seconds - before > start.elapsed_time(end) / 1000 / 2


@fast_paths.turned_off(REPLAY)  # the graphs would hold the memory that this measures
def test_a_full_card_gives_the_same_gradient_loss_and_outputs(caplog):
    overrides = {
        "model": LSTM | {"units": 512, "attention": "bahdanau", "dropout": 0},
        "data.limit": {"train": 1000, "validation": 200, "test": 1},
        "train.batch_size": 1000,
        "optimizers": "sgd",
    }
    model_and_data, recipe = model_and_recipe(overrides, gpu(micro_batch_tokens=10**6))

    def roomy_and_cramped(name, work):
        torch.cuda.set_per_process_memory_fraction(1.0)
        work()  # the libraries take their workspaces
        model_and_data.model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        held, roomy = torch.cuda.memory_allocated(), work()
        model_and_data.model.zero_grad()
        allow((torch.cuda.max_memory_allocated() - held) // 3)
        assert f"Out of memory in {name}." not in caplog.text
        cramped = work()
        assert f"Out of memory in {name}." in caplog.text
        return roomy, cramped

    beams = Generate(method="beam", beam_width=20, max_new_tokens=4)
    assert distance(*roomy_and_cramped("training", lambda: first_gradient(model_and_data, recipe))) < 1e-5
    roomy, cramped = roomy_and_cramped("evaluation", lambda: model_and_data.loss("train"))
    assert cramped == pytest.approx(roomy, rel=1e-6)
    outputs = roomy_and_cramped("decoding", lambda: model_and_data.score("validation", recipe.metrics, beams)[1])
    assert sum(one != other for one, other in zip(*outputs, strict=True)) <= 2  # ties, by rounding


def test_a_card_without_room_for_one_example_is_refused():
    training = Trainer(*model_and_recipe({"model.units": 2048}, gpu()))
    allow(0)
    with pytest.raises(BadSpec, match=r"one example.*slots_per_gpu"):
        training.train(1)


def test_a_trial_that_shares_a_card_keeps_to_its_part():
    total = torch.cuda.get_device_properties().total_memory
    gpu(slots_per_gpu=4)
    torch.empty(total // 8, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(total // 4, dtype=torch.uint8, device="cuda")


def member(rank, workers, models):
    accelerator = gpu("fp32", rank, workers)
    return [outcome(*model_and_recipe(UNEVEN | {"model": model}, accelerator)) for model in models]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_two_workers_give_the_training_of_one(backend, tiny_t5, tmp_path):
    if backend == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a card for each worker")
    models = [LSTM | {"dropout": 0}, {"family": "t5", "pretrained": str(tiny_t5), "dropout": 0}]
    first, second = in_process_group(tmp_path, member, 2, models, backend=backend)
    torch.testing.assert_close(first, member(0, 1, models), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_nccl_carries_the_gradients_and_nothing_waits_for_the_card(tmp_path, monkeypatch):
    """One card allows only a group of one, so the place is told of a second worker, which adds nothing."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        accelerator = gpu(workers=2)
        weight, unused = (torch.nn.Parameter(torch.ones(3, device="cuda")) for _ in range(2))
        (2 * weight).sum().backward()
        accelerator.all_reduce_gradients([weight, unused])  # the first makes NCCL's communicator
        torch.cuda.set_sync_debug_mode("error")
        accelerator.all_reduce_gradients([weight, unused])
        assert accelerator.broadcast(True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        distributed.destroy_process_group()
    assert (weight.grad.tolist(), unused.grad) == ([2, 2, 2], None)


def test_the_command_trains_on_the_gpu_by_default():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert command("train", "quickstart", "--set", "train.steps=10").status == 0
    assert torch.cuda.max_memory_allocated() > before


def test_the_doctor_trains_on_each_card():
    cards = torch.cuda.device_count()
    findings = node_checks.check_node("cuda", cards, Resources(), None)
    torch.cuda.set_device(0)
    assert [finding.subject for finding in findings[-cards:]] == [f"GPU {index}" for index in range(cards)]
    assert torch.cuda.get_device_name() in findings[-1].text and not any(finding.remedy for finding in findings)
