import pytest
import torch
from helpers import CPU, model_and_recipe

from raybench.models.contract import Padded
from raybench.models.vocabulary import PAD
from raybench.training.batches import batch_at
from raybench.training.finals import run_final
from raybench.training.trainer import Trainer

PADDED = {"train.loss_on_padding": True, "model.max_target_tokens": 40, "model.dropout": 0}


def test_t5_trains_and_scores_as_plain_transformers_does_on_padded_labels(tiny_t5):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    sgd = {"optimizers": [{"name": "sgd", "fixed": {"lr": 0.1}}], "train.steps": 3, "train.evals": 1}
    model_and_data, recipe = model_and_recipe({"model": {"family": "t5", "pretrained": str(tiny_t5)}} | PADDED | sgd)
    final, _ = run_final(model_and_data, recipe)

    plain, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(tiny_t5).eval(), AutoTokenizer.from_pretrained(tiny_t5)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)

    def loss_of(pairs):
        inputs = tokenizer(
            ["translate English to German: " + p.source for p in pairs], padding=True, return_tensors="pt"
        )
        labels = tokenizer([p.target for p in pairs], padding="max_length", max_length=40, return_tensors="pt")
        return plain(inputs.input_ids, inputs.attention_mask, labels=labels.input_ids).loss

    losses = []
    for step in range(3):
        optimizer.zero_grad()
        (loss := loss_of(batch_at(list(model_and_data.dataset.splits["train"]), 8, recipe.seed, step))).backward()
        optimizer.step()
        losses.append(loss.item())
    assert final.curve[0].train_loss == pytest.approx(sum(losses) / 3, rel=1e-5)
    for split, scores in (("validation", final.validation), ("test", final.test)):
        assert scores["loss"] == pytest.approx(loss_of(list(model_and_data.dataset.splits[split])).item(), rel=1e-5)
    assert final.signatures["loss"].endswith("padding:counted to 40 tokens")


def test_the_lstm_counts_its_padding_too_and_the_next_training_does_not():
    model_and_data, recipe = model_and_recipe(PADDED)
    Trainer(model_and_data, recipe).train(2)
    sources, targets = zip(*model_and_data.examples["test"], strict=True)
    targets = [target + [PAD] * (40 - len(target)) for target in targets]
    summed = model_and_data.model.loss(Padded.of(sources, CPU.device), Padded.of(targets, CPU.device))
    assert model_and_data.loss("test") == pytest.approx(summed.item() / (40 * len(targets)), rel=1e-5)

    masked = recipe.with_params({"train.loss_on_padding": False})
    assert masked.training != recipe.training
    assert run_final(model_and_data, masked, until=1)[0].signatures["loss"].endswith("padding:masked")
