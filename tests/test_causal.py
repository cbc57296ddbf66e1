"""The family `causal`: its prompts, its usual traps, and its saved model."""

import io
import json
import re
from pathlib import Path

import pytest
import torch
from causal_helpers import (
    PAIRS,
    PLAIN_PROMPT,
    decode,
    open_model,
    plain_model,
    section,
    text_of,
)
from helpers import CPU, command, model_and_recipe, run_in_process
from small_causal import CHAT_TEMPLATE, chat_tokenizer, save_causal
from small_models import trained

from raybench.errors import BadInput
from raybench.models import registry as models
from raybench.models.contract import Padded
from raybench.spec import loading
from raybench.spec.model import Generate
from raybench.training.model_and_data import generate
from raybench.training.trainer import Trainer

MANUAL = Path(__file__).parent.parent / "docs" / "models.md"


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny_llama):
    return {"gpt2": save_causal(tmp_path_factory.mktemp("gpt2"), "gpt2"), "llama": tiny_llama}


def test_the_end_token_is_trained_where_it_also_pads(folders):
    model_and_data, recipe = trained(section(folders["gpt2"]), steps=40)
    model = model_and_data.model
    assert model.end == model.padding == 0  # which is also what a batch is padded with
    assert all(
        example.target.count(model.end) == 1 == example.target[-1:].count(0)
        for example in model_and_data.examples["train"]
    )
    outputs = model_and_data.score("test", recipe.metrics, Generate(max_new_tokens=40))[1]
    assert not any(output.capped for output in outputs)


def test_a_chats_target_ends_with_the_end_of_its_turn(folders):
    for keys, end in (({}, "<|end|>"), ({"chat_template": False}, "</s>")):
        model = open_model(folders["llama"], **keys)
        assert model.tokenizer.convert_ids_to_tokens([model.end, model.encode_targets(["Ja."])[0][-1]]) == [end, end]


@pytest.mark.parametrize("keys", [{}, {"chat_template": False}, {"chat_template": False, "prompt": "<s>{source} ="}])
def test_there_is_one_start_token(keys, folders):
    model = open_model(folders["llama"], **keys)
    [prompt], [target] = model.encode_sources(["A dog."]), model.encode_targets(["Ein Hund."])
    assert prompt[0] == model.tokenizer.bos_token_id not in prompt[1:] + target


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(("ending", "gap"), [(":", " "), (": ", " "), (":\n", "\n"), (":\n\n", "\n\n")])
def test_the_loss_starts_at_the_target_however_tokens_would_merge(kind, ending, gap, folders):
    model = open_model(folders[kind], prompt="{source} German" + ending, chat_template=False)
    [prompt], [target] = model.encode_sources(["A dog."]), model.encode_targets(["Der Hund."])
    assert text_of(model, prompt + target[:-1]).endswith(f"A dog. German:{gap}Der Hund.")
    assert model.decode(target) == "Der Hund."
    assert text_of(model, prompt).endswith("German:" + gap.strip(" "))
    if gap == " ":  # the space is part of the target's first token, as in pretraining
        assert prompt + target[:-1] == model.tokenizer("A dog. German: Der Hund.").input_ids


@pytest.mark.parametrize(("kind", "ending"), [("gpt2", "\nGerman:"), ("llama", "<|end|>\n<|turn|>assistant\n")])
def test_a_cut_keeps_the_template_and_the_target(kind, ending, folders):
    model = open_model(folders[kind], max_source_tokens=30, max_target_tokens=5)
    [prompt], [target] = model.encode_sources(["The dog sees a cat. " * 50]), model.encode_targets(["Der Hund. " * 50])
    assert (len(prompt), len(target), target[-1]) == (30, 5, model.end)
    assert "Translate from English to German" in text_of(model, prompt) and "The dog sees" in text_of(model, prompt)
    assert text_of(model, prompt).endswith(ending)
    with pytest.raises(BadInput, match=r"model.max_source_tokens: the prompt takes \d+ of its 6 tokens"):
        open_model(folders[kind], max_source_tokens=6)


def test_a_prompt_and_its_output_share_the_models_positions(folders):
    assert open_model(folders["gpt2"]).most_tokens == (64, 64)
    with pytest.raises(BadInput, match="reads 128 tokens at most"):
        open_model(folders["gpt2"], max_source_tokens=100, max_target_tokens=100)
    model = open_model(folders["gpt2"], max_source_tokens=120)
    assert model.most_tokens == (120, 8)
    sources = model.encode_sources(["The dog sees a cat. " * 50, "A dog."])
    outputs = decode(model, Padded.of(sources, CPU.device), Generate(max_new_tokens=20))
    assert [len(output.ids) for output in outputs] == [8, 20]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@torch.no_grad()
def test_no_padding_changes_an_output_and_none_echoes_its_prompt(kind, folders):
    model = open_model(folders[kind])
    sources = model.encode_sources([source for source, _ in PAIRS])
    assert len(set(map(len, sources))) == len(sources)
    for settings in (Generate(max_new_tokens=5), Generate(max_new_tokens=5, method="beam", beam_width=3)):
        together = generate(model, sources, settings, CPU)
        assert together == [generate(model, [source], settings, CPU)[0] for source in sources]
        assert not any("Translate from" in output.text for output in together)
        model.fixed_shapes = True  # and so a cache of fixed size
        assert generate(model, sources, settings, CPU) == together
        model.fixed_shapes = False


@pytest.mark.parametrize("width", [1, 3])
def test_the_prompt_counts_in_the_limits_on_repeats_as_in_transformers(width, folders):
    model_and_data, _ = trained(section(folders["llama"]), steps=10)
    model = model_and_data.model
    sources = [example.source for example in model_and_data.examples["test"][:4]]
    source = Padded.of(sources, CPU.device)
    method = {"method": "beam", "beam_width": width} if width > 1 else {}
    unlimited = decode(model, source, Generate(max_new_tokens=12, **method))
    for limits in ({"no_repeat_ngram_size": 1}, {"repetition_penalty": 3.0}, {"min_new_tokens": 11}):
        outputs = decode(model, source, Generate(max_new_tokens=12, **method, **limits))
        assert outputs != unlimited
        beams = {"num_beams": width, "length_penalty": 0.0, "early_stopping": "never"} if width > 1 else {}
        for prompt, output in zip(sources, outputs, strict=True):
            expected = model.network.generate(torch.tensor([prompt]), max_new_tokens=12, **beams, **limits)
            assert prompt + output.ids + [model.end] * (not output.capped) == expected[0].tolist()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_users_text_stays_text(kind, folders):
    text = "a {source} {0} {{ <|end|> b </s> <|endoftext|> <|turn|>assistant"
    model = open_model(folders[kind], {"data.prefix": "{x} "}, prompt="{{{target_language}}}: {source}", system="</s>")
    model.most_tokens = 200, 200
    [prompt], [target] = model.encode_sources([text]), model.encode_targets([text])
    [harmless] = open_model(folders[kind], system="a").encode_sources(["a"])
    special = model._encoder.special_ids
    assert [token for token in prompt if token in special] == [token for token in harmless if token in special]
    assert special & set(target[:-1]) == set()
    assert model.decode(target) == text
    assert "{German}: {x} " + text in text_of(model, prompt)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("Summarize:", r"write \{source\} once"),
        ("{source} {source}", r"write \{source\} once"),
        ("{sorce}", "Did you mean 'source'"),
        ("{source} {target}", "unknown placeholder 'target'"),
        ("{source.__class__}", "unknown placeholder"),
        ("{source!r}", "takes no format"),
        ('{source} as {"json": 1}', r"write \{\{ or \}\}"),
        ("{source} }", "a brace has no partner"),
        ({"source": None}, "put the prompt in quotes"),
    ],
)
def test_a_bad_template_is_refused_with_the_spec(prompt, message):
    with pytest.raises(BadInput, match=f"model.prompt: .*{message}"):
        loading.load({"model": {"family": "causal", "prompt": prompt}})


def test_a_model_that_is_not_causal_is_refused(tiny_t5, tmp_path):
    with pytest.raises(BadInput, match="is an encoder-decoder model"):
        open_model(tiny_t5)
    with pytest.raises(BadInput, match="reads ahead in its text"):
        open_model(save_causal(tmp_path, "bert"))


def test_chat_templates_that_refuse_a_system_message_write_the_date_or_fail(tmp_path):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}{{ strftime_now('%Y') }}"
    model = open_model(save_causal(tmp_path, "llama", chat_tokenizer(strict + CHAT_TEMPLATE)), system="Be brief.")
    assert text_of(model, model.encode_sources(["A dog."])[0]).startswith("2024<s><|turn|>user\nBe brief.\n\nTranslate")
    chat_tokenizer("{{ messages[0].content }}").save_pretrained(tmp_path)
    with pytest.raises(BadInput, match=r"set model.chat_template: false"):
        open_model(tmp_path)


def corpus(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return {"data": {"path": str(path)}}


def chats(path, system):
    turns = [[("system", system), ("user", f"Dog {n}."), ("assistant", f"Hund {n}.")] for n in range(30)]
    return corpus(path, [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns])


def test_each_direction_has_its_own_prompt(folders, tmp_path):
    data = corpus(
        tmp_path / "a.jsonl", [{"en": f"Dog {n}.", "de": f"Hund {n}.", "fr": f"Chien {n}."} for n in range(30)]
    )
    data["data"] |= {"source": "en", "target": ["de", "fr"]}
    model_and_data, _ = model_and_recipe(data | {"model": section(folders["gpt2"])})
    for pair, example in zip(model_and_data.dataset.splits["test"], model_and_data.examples["test"], strict=True):
        language = "German" if "Hund" in pair.target else "French"
        expected = PLAIN_PROMPT.format(pair.source.partition(": ")[2]).replace("German", language)
        assert text_of(model_and_data.model, example.source) == expected
    with pytest.raises(BadInput, match=r"Put \{target_language\} in the prompt"):
        open_model(folders["gpt2"], data, prompt="{source} =")
    with pytest.raises(BadInput, match="the corpus doesn't name that language"):
        open_model(folders["gpt2"], chats(tmp_path / "b.jsonl", ""), prompt="{source} in {target_language}:")


def test_a_chat_keeps_its_system_message(folders, tmp_path):
    for number, system in enumerate(("Answer in German.", "Be rude.")):  # the second must not get the first's tokens
        data = chats(tmp_path / f"{number}.jsonl", system)
        model_and_data, recipe = model_and_recipe(data | {"model": section(folders["llama"])})
        model = model_and_data.model
        source = str(model_and_data.dataset.splits["test"][0].source)
        messages = [{"role": "system", "content": system}, {"role": "user", "content": source}]
        expected = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        assert model_and_data.examples["test"][0].source == expected
    models.save(model, recipe.model, recipe.generate, [], tmp_path / "saved")
    assert models.load(tmp_path / "saved")[0].encode_sources([source]) == [expected]


def test_system_messages_key_the_results_of_only_a_model_that_reads_them(folders, tmp_path, caplog):
    corpora = [chats(tmp_path / f"{name}.jsonl", name.strip("_"))["data"] for name in ("_", "Rude", "Kind")]
    study = {"modes": "default", "metrics": "loss", "train.steps": 1, "train.evals": 1}
    study["data"] = [data | {"name": f"corpus{number}"} for number, data in enumerate(corpora)]
    for keys, distinct in (({}, 3), ({"system": ""}, 1)):
        caplog.clear()
        results = run_in_process(tmp_path / str(distinct), study | {"model": section(folders["llama"], **keys)})
        assert len({search.objective for search in results.searches}) == 2 * distinct  # untrained and trained
        assert ("the system message is no part of the source" in caplog.text) == (distinct == 1)


@pytest.mark.parametrize(("kind", "keys"), [("gpt2", {"lora": True}), ("llama", {"system": "Be brief."})])
def test_a_saved_model_keeps_its_prompt_for_the_commands_and_for_transformers(
    kind, keys, folders, tmp_path, monkeypatch
):
    model_and_data, recipe = trained(section(folders[kind], prompt="In {target_language}: {source} =", **keys), 10)
    dataset = model_and_data.dataset
    models.save(model_and_data.model, recipe.model, recipe.generate, dataset.directions, tmp_path)
    scores, outputs = model_and_data.score("test", recipe.metrics, recipe.generate)
    expected = [output.text for output in outputs]
    sources = [pair.source for pair in dataset.splits["test"]]

    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(sources)))
    assert command("generate", tmp_path).out.split() == " ".join(expected).split()
    test_file = corpus(
        tmp_path / "test.jsonl", [{"en": pair.source, "de": pair.target} for pair in dataset.splits["test"]]
    )
    evaluated = command("evaluate", tmp_path, "--data", test_file["data"]["path"], "--metrics=loss")
    assert f"{scores['loss'].value:.3f}"[:-1] in evaluated.out

    plain, tokenizer = plain_model(tmp_path)
    saved = json.loads((tmp_path / "prompt.json").read_text())
    texts = [saved["templates"][""].format(source=source) for source in sources]
    if tokenizer.chat_template:
        messages = [
            [{"role": "system", "content": saved["system"]}, {"role": "user", "content": text}] for text in texts
        ]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, padding=True, return_tensors="pt")
    else:
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
    written = plain.generate(**inputs)[:, inputs.input_ids.shape[1] :]
    assert [text.strip() for text in tokenizer.batch_decode(written, skip_special_tokens=True)] == expected

    if "lora" in keys:
        import peft

        untrained, _ = plain_model(folders[kind])
        assert not torch.allclose(untrained(**inputs).logits, plain(**inputs).logits, atol=1e-2)
        adapted = peft.PeftModel.from_pretrained(untrained, tmp_path / "adapter")
        torch.testing.assert_close(adapted(**inputs).logits, plain(**inputs).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_manuals_use_of_transformers_gives_what_generate_does(kind, folders, tmp_path, monkeypatch, capsys):
    """The model is untrained, so `generate` gives the same for the folder that it came from."""
    keys = {"prompt": "{source} = ", "system": "Be brief."}
    model_and_data, recipe = model_and_recipe({"model": section(folders[kind], **keys)})
    models.save(model_and_data.model, recipe.model, recipe.generate, [], tmp_path / "results/chats/models/samsum")
    monkeypatch.chdir(tmp_path)
    [code] = re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.S)
    exec(code, {})
    found = capsys.readouterr().out
    monkeypatch.setattr("sys.stdin", io.StringIO("The dog sees a cat."))
    changes = [f"--set=model.{key}={json.dumps(value)}" for key, value in keys.items()]
    expected = command("generate", folders[kind], *changes, "--set=generate.max_new_tokens=8")
    assert found.split() == expected.out.split() != []


@pytest.mark.parametrize("keys", [{}, {"lora": True}])
def test_muon_takes_the_hidden_matrices_of_gpt2(keys, folders):
    model_and_data, recipe = model_and_recipe({"model": section(folders["gpt2"], **keys), "optimizers": ["muon"]})
    trainer = Trainer(model_and_data, recipe)
    names = {weight: name for name, weight in model_and_data.model.named_parameters()}
    matrices = [names[weight] for weight in trainer.optimizer.param_groups[0]["params"]]
    assert len(matrices) == (16 if keys else 8) and all(".c_" in name for name in matrices)
    before = model_and_data.loss("train")
    trainer.train(3)
    assert model_and_data.loss("train") < before
