import pytest
import torch
from helpers import CPU, bench_and_recipe, save_tiny_model, weights
from hypothesis import given
from hypothesis import strategies as st

from raybench.errors import BadInput
from raybench.models import table as models
from raybench.models.contract import Padded
from raybench.models.vocabulary import END, START, Vocabulary, detokenize, tokenize
from raybench.training.bench import generate
from raybench.training.loop import Training


def loss_of(model, examples):
    return model.loss(*(Padded.of(side, CPU.device) for side in zip(*examples, strict=True)))


def trained(section, steps=30):
    overrides = {
        "model": section,
        "train.steps": steps,
        "optimizers.adam.fixed.lr": 0.02,
        "generate.max_new_tokens": 20,
    }
    bench, recipe = bench_and_recipe(overrides)
    Training(bench, recipe).advance(steps)
    bench.model.eval()
    return bench, recipe


@given(st.text())
def test_tokens_join_back_into_the_text(text):
    assert detokenize(tokenize(text)) == " ".join(text.split())


def test_punctuation_is_no_part_of_a_word():
    vocabulary = Vocabulary.build(["Hund, Hund. (Hund)"], 100)
    assert vocabulary.tokens.count("Hund") == 1
    assert vocabulary.decode(vocabulary.encode("Hund, Katze.")) == "Hund, <unk>."


def test_padding_and_batch_mates_change_nothing(model):
    bench, recipe = trained(model)
    examples = bench.examples["test"]
    assert len({len(example.target) for example in examples}) > 1
    with torch.no_grad():
        alone = sum(loss_of(bench.model, [example]).item() for example in examples)
        assert loss_of(bench.model, examples).item() == pytest.approx(alone, rel=1e-5)
    assert bench.loss("test") == pytest.approx(alone / sum(len(example.target) for example in examples), rel=1e-5)
    sources = [example.source for example in examples]
    together = generate(bench.model, sources, recipe.generate, CPU)
    assert together == [generate(bench.model, [source], recipe.generate, CPU)[0] for source in sources]


def test_reset_returns_to_the_seeds_weights(model):
    bench, recipe = bench_and_recipe({"model": model})
    training = Training(bench, recipe)
    start = weights(bench.model)
    training.advance(2)
    assert not torch.equal(weights(bench.model), start)
    bench.model.reset(recipe.seed)
    assert torch.equal(weights(bench.model), start)


def test_a_saved_model_gives_the_same_outputs(model, tmp_path):
    bench, recipe = trained(model)
    models.save(bench.model, recipe.model, recipe.generate, [], tmp_path)
    loaded, settings = models.load(tmp_path)
    texts = [pair.source for pair in bench.dataset.splits["test"]]
    expected = bench.score("test", recipe.metrics, recipe.generate)[1]
    assert generate(loaded, loaded.encode_sources(texts), settings, CPU) == expected
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}


def plain_lstm_loss(model, source, target):
    """The model's definition, for one sentence, one token at a time."""
    spec, w = model.spec, model.state_dict()

    def cell(name, x, h, c):
        i, f, g, o = (w[f"{name}.weight_ih"] @ x + w[f"{name}.weight_hh"] @ h + w[f"{name}.bias_ih"]).chunk(4)
        c = (f + 1).sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def stack(name, vectors, depth):
        states = []
        for layer in range(depth):
            state, outputs = (torch.zeros(spec.units),) * 2, []
            for x in vectors:
                state = cell(f"{name}.layers.{layer}.cell", x, *state)
                outputs.append(state[0])
            vectors = outputs
            states.append(state)
        return vectors, states

    embedded = [w["source_embedding.weight"][token] for token in source]
    if spec.encoder == "uni":
        memory, states = stack("encoder", embedded, spec.layers)
    else:
        forwards, forward_states = stack("encoder.forwards", embedded, spec.layers // 2)
        backwards, backward_states = stack("encoder.backwards", embedded[::-1], spec.layers // 2)
        memory = [torch.cat(pair) for pair in zip(forwards, backwards[::-1], strict=True)]
        states = [state for pair in zip(forward_states, backward_states, strict=True) for state in pair]

    memory, a, loss = torch.stack(memory), torch.zeros(spec.units), 0
    for previous, token in zip([START, *target], target, strict=False):
        h = torch.cat([w["target_embedding.weight"][previous], a])
        for layer in range(spec.layers):
            states[layer] = cell(f"decoder.cells.{layer}", h, *states[layer])
            h = states[layer][0]
        scores = w.get("decoder.attention.gain", 1) * (memory @ w["decoder.attention.key.weight"].T @ h)
        a = w["decoder.mix.weight"] @ torch.cat([h, scores.softmax(0) @ memory])
        loss -= (w["logits.weight"] @ a).log_softmax(0)[token]
    return loss


@pytest.mark.parametrize(("encoder", "layers", "attention"), [("uni", 2, "luong"), ("bi", 4, "scaled_luong")])
def test_the_lstm_equals_its_definition(encoder, layers, attention):
    bench, _ = trained({"units": 8, "encoder": encoder, "layers": layers, "attention": attention})
    examples = bench.examples["test"]
    with torch.no_grad():
        expected = sum(plain_lstm_loss(bench.model, *example).item() for example in examples)
        assert loss_of(bench.model, examples).item() == pytest.approx(expected, rel=1e-5)


def test_the_lstm_starts_cuts_and_stops_as_defined():
    bench, recipe = bench_and_recipe({"model.max_train_tokens": 4, "generate.max_new_tokens": None})
    Training(bench, recipe)
    assert 0.09 < torch.cat([p.flatten() for p in bench.model.trainable()]).abs().max() <= 0.1
    assert recipe.train.clip == 5
    assert {(len(source), len(target), target[-1]) for source, target in bench.examples["train"]} == {(4, 5, END)}
    bench.model.logits.weight.data.zero_()  # never says the end
    sources = [example.source for example in bench.examples["test"]]
    outputs = bench.model.generate(Padded.of(sources, CPU.device), bench.with_room(recipe.generate))
    assert [(len(output.ids), output.capped) for output in outputs] == [(2 * len(s), True) for s in sources]


@pytest.mark.parametrize("kind", ["t5", "bart", "m2m_100"])
def test_a_hugging_face_model_agrees_with_plain_transformers(kind, tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    bench, recipe = trained({"pretrained": str(save_tiny_model(tmp_path / "start", kind))}, steps=40)
    models.save(bench.model, recipe.model, recipe.generate, [], tmp_path / "saved")
    plain = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "saved")

    sources, targets, _ = zip(*bench.dataset.splits["test"], strict=True)
    prefix = "translate English to German: " if kind == "t5" else ""
    inputs = tokenizer([prefix + source for source in sources], padding=True, return_tensors="pt")
    inputs = {key: inputs[key] for key in ("input_ids", "attention_mask")}
    labels = tokenizer(list(targets), padding=True, return_tensors="pt").input_ids
    loss = plain(**inputs, labels=labels.masked_fill(labels == 0, -100)).loss
    scores, outputs = bench.score("test", recipe.metrics, recipe.generate)
    assert scores["loss"].value == pytest.approx(loss.item(), rel=1e-5)
    assert any(output.text for output in outputs)
    assert [o.text for o in outputs] == tokenizer.batch_decode(plain.generate(**inputs), skip_special_tokens=True)


def test_a_folder_that_is_no_model_is_refused(tmp_path):
    with pytest.raises(BadInput, match=r"model.pretrained: can't load"):
        bench_and_recipe({"model": {"pretrained": str(tmp_path)}})
