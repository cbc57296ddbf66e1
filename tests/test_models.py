"""The contract that every model family keeps, and the adding of a family in one file."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import CPU, TINY, command, model_and_recipe, run_in_process, save_tiny_model, weights
from small_models import trained
from torch.nn import functional

from raybench.errors import BadInput
from raybench.models import decoding, families
from raybench.models import registry as models
from raybench.models.contract import Padded
from raybench.models.vocabulary import END
from raybench.spec import loading
from raybench.training.model_and_data import generate
from raybench.training.trainer import Trainer

TEST_FAMILIES = Path(__file__).parent / "families"
SMALL = {"lstm": {"units": 16, "layers": 2, "encoder": "bi", "attention": "scaled_luong"}}


@pytest.fixture
def test_families(monkeypatch):
    """Has the same effect as putting their files into raybench/models/families/."""
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(TEST_FAMILIES)])
    yield
    families._import_config_class.cache_clear()


@pytest.fixture(params=sorted({*families.names(), "toy", "letters", "own"}))
def model(request, test_families):
    """The spec's model section for each family, a newly added one included."""
    if request.param == "own":
        return {"class": f"{Path(__file__).with_name('own_transformer.py')}:Transformer", "width": 16, "layers": 1}
    section = {"family": request.param} | SMALL.get(request.param, {})
    if request.param in ("t5", "seq2seq"):
        section["pretrained"] = str(request.getfixturevalue("tiny_t5"))
    if request.param == "causal":
        section["pretrained"] = str(request.getfixturevalue("tiny_llama"))
    return section


def loss_of(model, examples):
    return model.loss(*(Padded.of(side, CPU.device) for side in zip(*examples, strict=True)))


def test_padding_and_batch_mates_change_nothing(model):
    model_and_data, recipe = trained(model)
    examples = model_and_data.examples["test"]
    assert len({len(example.target) for example in examples}) > 1
    with torch.no_grad():
        alone = sum(loss_of(model_and_data.model, [example]).item() for example in examples)
        assert loss_of(model_and_data.model, examples).item() == pytest.approx(alone, rel=1e-5)
    assert model_and_data.loss("test") == pytest.approx(
        alone / sum(len(example.target) for example in examples), rel=1e-5
    )
    sources = [example.source for example in examples]
    together = generate(model_and_data.model, sources, recipe.generate, CPU)
    assert together == [generate(model_and_data.model, [source], recipe.generate, CPU)[0] for source in sources]


@torch.no_grad()
def test_the_loss_and_the_stepper_agree_with_forward(model):
    model_and_data, recipe = model_and_recipe({"model": model})
    network = model_and_data.model.eval()
    network.reset(1)
    source, target = CPU.pad(model_and_data.examples["test"][:4])
    previous = network.shift_right(target)
    logits = network(source, previous)
    expected = functional.cross_entropy(logits[target.mask], target.ids[target.mask], reduction="sum")
    assert network.loss(source, target).item() == pytest.approx(expected.item(), rel=1e-5)

    stepper = network.stepper(source, recipe.generate)
    assert previous[:, 0].tolist() == [stepper.start] * 4
    rows = torch.arange(4)
    for position, kept in enumerate(torch.tensor([[3, 1, 1, 0], [2, 0, 3, 3], [0, 1, 2, 3]])):
        found, _ = stepper.step(previous[rows, position])
        torch.testing.assert_close(found, logits[rows, position], rtol=1e-4, atol=1e-4)
        stepper.keep(kept)
        rows = rows[kept]


def test_reset_returns_to_the_seeds_weights(model):
    model_and_data, recipe = model_and_recipe({"model": model})
    training = Trainer(model_and_data, recipe)
    start = weights(model_and_data.model)
    training.train(2)
    assert not torch.equal(weights(model_and_data.model), start)
    model_and_data.model.reset(recipe.seed)
    assert torch.equal(weights(model_and_data.model), start)


def test_a_saved_model_gives_the_same_outputs(model, tmp_path):
    model_and_data, recipe = trained(model)
    models.save(model_and_data.model, recipe.model, recipe.generate, [], tmp_path)
    loaded, settings = models.load(tmp_path)
    texts = [pair.source for pair in model_and_data.dataset.splits["test"]]
    expected = model_and_data.score("test", recipe.metrics, recipe.generate)[1]
    assert generate(loaded, loaded.encode_sources(texts), settings, CPU) == expected
    assert {path.suffix for path in tmp_path.glob("*.*")} - {".model", ".jinja"} == {".json", ".safetensors"}


def test_the_default_reset_follows_the_seed_and_leaves_the_random_state(test_families):
    model = model_and_recipe({"model": {"family": "toy"}})[0].model
    random_state = torch.get_rng_state()
    model.reset(1)
    first = weights(model)
    model.reset(2)
    assert not torch.equal(weights(model), first)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert {id(matrix) for matrix in model.hidden_matrices()} == set(map(id, model.decoder.all_weights[0][:2]))


def test_a_family_in_one_file_is_searched_saved_and_used(test_families, tmp_path, monkeypatch):
    changes = {
        "model": {"family": "toy", "vocabulary": "words"},
        "modes": "full",
        "strategies": "random",
        "search.space.model.width": {"choice": [16, 24]},
        "optimizers.adam.fixed.lr": 0.03,
        "train.steps": 30,
        "train.evals": 2,
    }
    results = run_in_process(tmp_path, changes)
    untrained, searched = results.searches
    assert searched.objective < 0.8 * untrained.objective
    assert {trial.params["model.width"] for trial in results.trials} == {16, 24}

    saved = tmp_path / "models" / "synthetic-en-de"
    monkeypatch.setattr("sys.stdin", io.StringIO("The dog sees a cat.\n"))
    generated = command("generate", saved, "--set=generate.method=beam")
    assert generated.status == 0
    assert generated.out.split()[0] in models.load(saved)[0].targets.tokens


def test_a_key_of_a_nested_section_can_be_searched(test_families, tmp_path):
    changes = {
        "model": {"family": "letters"},
        "modes": "full",
        "strategies": "random",
        "search.space.model.bottleneck.rank.int": [2, 6],
    }
    results = run_in_process(tmp_path, changes)
    ranks = {trial.params["model.bottleneck.rank"] for trial in results.trials}
    saved, _ = models.load(tmp_path / "models" / "synthetic-en-de")
    assert len(ranks) > 1
    assert saved.output[0].out_features in ranks <= {2, 3, 4, 5, 6}


def test_a_family_whose_config_has_another_name_is_refused(tmp_path, monkeypatch):
    (tmp_path / "misnamed.py").write_text((TEST_FAMILIES / "toy.py").read_text("utf-8"))
    monkeypatch.setattr(families, "__path__", [str(tmp_path)])
    with pytest.raises(BadInput, match=r'misnamed.py needs a ModelConfig subclass with `family: Literal\["misnamed"'):
        loading.load({"model": {"family": "misnamed"}})


_IMPORTS = f"""
import sys
from raybench.engine.plan import make_plan, prepare
from raybench.spec import loading

loading.load({{"model": {{"family": "t5"}}}})
prepared = prepare(loading.load({TINY}))
assert "torch" not in sys.modules
make_plan(prepared)
assert "torch" in sys.modules and "transformers" not in sys.modules
"""


def test_a_built_in_spec_needs_no_torch_and_an_lstm_no_transformers():
    subprocess.run([sys.executable, "-c", _IMPORTS], check=True)


def test_the_lstm_starts_cuts_and_stops_as_defined():
    model_and_data, recipe = model_and_recipe({"model.max_train_tokens": 4, "generate.max_new_tokens": None})
    Trainer(model_and_data, recipe)
    assert 0.09 < torch.cat([p.flatten() for p in model_and_data.model.trainable()]).abs().max() <= 0.1
    assert recipe.train.clip == 5
    assert {(len(source), len(target), target[-1]) for source, target in model_and_data.examples["train"]} == {
        (4, 5, END)
    }
    model_and_data.model.logits.weight.data.zero_()  # never says the end
    sources = [example.source for example in model_and_data.examples["test"]]
    outputs = decoding.generate(
        model_and_data.model, Padded.of(sources, CPU.device), model_and_data.with_output_limit(recipe.generate)
    )
    assert [(len(output.ids), output.capped) for output in outputs] == [(2 * len(s), True) for s in sources]


@pytest.mark.parametrize("kind", ["t5", "bart", "m2m_100"])
def test_a_hugging_face_model_agrees_with_plain_transformers(kind, tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model_and_data, recipe = trained({"pretrained": str(save_tiny_model(tmp_path / "start", kind))}, steps=40)
    models.save(model_and_data.model, recipe.model, recipe.generate, [], tmp_path / "saved")
    plain = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "saved")

    sources, targets, _ = zip(*model_and_data.dataset.splits["test"], strict=True)
    prefix = "translate English to German: " if kind == "t5" else ""
    inputs = tokenizer([prefix + source for source in sources], padding=True, return_tensors="pt")
    inputs = {key: inputs[key] for key in ("input_ids", "attention_mask")}
    labels = tokenizer(list(targets), padding=True, return_tensors="pt").input_ids
    loss = plain(**inputs, labels=labels.masked_fill(labels == 0, -100)).loss
    scores, outputs = model_and_data.score("test", recipe.metrics, recipe.generate)
    assert scores["loss"].value == pytest.approx(loss.item(), rel=1e-5)
    assert any(output.text for output in outputs)
    assert [o.text for o in outputs] == tokenizer.batch_decode(plain.generate(**inputs), skip_special_tokens=True)


def test_a_folder_that_is_no_model_is_refused(tmp_path):
    with pytest.raises(BadInput, match=r"model.pretrained: can't load"):
        model_and_recipe({"model": {"pretrained": str(tmp_path)}})
