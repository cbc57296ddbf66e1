"""The side of `transformers`: its Trainer with its defaults, which has a fused AdamW, and its `generate`."""

import itertools
import tempfile
from typing import Any

import torch
import transformers

from raybench.models.contract import Example
from raybench.training.batches import batch_at
from versus import trials, work
from versus.pool import TRIALS
from versus.turns import Turns
from versus.work import Batches, Setting

torch.backends.cuda.enable_cudnn_sdp(False)  # as raybench does: it would plan anew for each shape


def trainer_for(setting: Setting, batches: list[list[Example]], folder: str, **options: Any) -> dict[str, Any]:
    """Arguments for a Trainer that takes these batches, in order, each padded to its longest."""
    pad = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(setting.pretrained))
    return {
        "model_init": lambda: transformers.AutoModelForSeq2SeqLM.from_pretrained(setting.pretrained),
        "train_dataset": batches,
        "data_collator": lambda one: pad([{"input_ids": e.source, "labels": e.target} for e in one[0]]),
        "args": transformers.Seq2SeqTrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=1,  # an item is a whole batch
            per_device_eval_batch_size=1,
            train_sampling_strategy="sequential",
            remove_unused_columns=False,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            bf16=setting.gpu and torch.cuda.is_bf16_supported(including_emulation=False),
            use_cpu=not setting.gpu,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        ),
    }


class Timer(transformers.TrainerCallback):
    """Takes a turn for each round of batches, but the first, which warms up."""

    def __init__(self, turns: Turns, rounds: list[list[list[Example]]]) -> None:
        self._turns = turns
        self._rounds = rounds
        self._ends = list(itertools.accumulate(map(len, rounds)))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in self._ends[1:]:
            self._turns.rate(work.TRAINING, work.target_tokens(self._rounds[self._ends.index(state.global_step)]))
        if state.global_step in self._ends[:-1]:
            self._turns.begin()


def train_t5(turns: Turns, setting: Setting, wanted: Batches) -> None:
    torch.set_num_threads(1)
    rounds = work.rounds_of_batches(setting, wanted)
    with tempfile.TemporaryDirectory() as folder:
        arguments = trainer_for(setting, list(itertools.chain(*rounds)), folder, learning_rate=1e-4)
        transformers.Seq2SeqTrainer(**arguments, callbacks=[Timer(turns, rounds)]).train()
    turns.note_memory()


def t5_trials(turns: Turns, setting: Setting) -> None:
    """It is handed its tokens, evaluates in large batches of similar lengths, and writes no checkpoint."""
    torch.set_num_threads(1)
    wanted, examples = trials.Trials.of_t5(setting), work.tokenized(trials.t5_spec(setting))
    train = [batch_at(examples["train"], trials.BATCH_SIZE, 1, step) for step in range(wanted.steps)]
    by_length = sorted(examples["validation"], key=lambda example: len(example.source))
    validation = [by_length[at : at + 128] for at in range(0, len(by_length), 128)]
    evaluating = {"eval_strategy": "steps", "eval_steps": wanted.steps // trials.EVALS}
    for seed in range(work.ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            arguments = trainer_for(setting, train, folder, **evaluating)
            turns.begin()
            trainer = transformers.Seq2SeqTrainer(**arguments, eval_dataset=validation)  # type: ignore[arg-type]
            for rate in wanted.peer_rates(seed):
                trainer.args.learning_rate = rate
                trainer.train()  # which loads the model anew, as in `hyperparameter_search`
            turns.rate(TRIALS, 3600 * wanted.peer_count)


def decode_t5(turns: Turns, setting: Setting) -> None:
    torch.set_num_threads(1)
    warm_up, *rounds = work.test_rounds(setting)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(setting.pretrained)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(setting.pretrained).to("cuda" if setting.gpu else "cpu")

    def outputs(sources: list[list[int]], width: int, penalty: int, most: int) -> list[str]:
        texts, size = [], 256 if setting.gpu else 32
        for at in range(0, len(sources), size):
            batch = tokenizer.pad({"input_ids": sources[at : at + size]}, return_tensors="pt").to(model.device)
            ids = model.generate(**batch, num_beams=width, length_penalty=float(penalty), max_new_tokens=most)
            texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return texts

    outputs(warm_up, 1, 0, 8)
    for sources, (name, (width, penalty)) in itertools.product(rounds, work.T5_DECODINGS.items()):
        turns.begin()
        turns.decoded(name, outputs(sources, width, penalty, work.MOST_NEW_TOKENS))
    turns.note_memory()
