import pytest
import torch
from helpers import CPU, model_and_recipe, save_tiny_model, weights
from small_models import trained

from raybench.errors import BadInput
from raybench.models import decoding
from raybench.models import registry as models
from raybench.models.contract import Padded
from raybench.models.vocabulary import END
from raybench.training.model_and_data import generate
from raybench.training.trainer import Trainer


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
    assert {path.suffix for path in tmp_path.iterdir()} - {".model"} == {".json", ".safetensors"}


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
