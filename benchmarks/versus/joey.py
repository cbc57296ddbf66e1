"""JoeyNMT's side: its own trainer and search, on a model of the shape of raybench's."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
from joeynmt.config import parse_global_args, set_validation_args
from joeynmt.prediction import predict, prepare
from joeynmt.training import TrainManager

from versus import trials, work
from versus.pool import TRIALS
from versus.turns import Turns
from versus.work import Setting

WARM_UP_STEPS = 2


def _config(setting: Setting, folder: Path) -> dict[str, Any]:
    words = {"level": "word", "voc_limit": work.LSTM_WORDS - 4, "max_length": 50}  # its four marks come on top
    side = {"type": "recurrent", "rnn_type": "lstm", "hidden_size": work.LSTM_UNITS, "dropout": work.LSTM_DROPOUT}
    side["embeddings"] = {"embedding_dim": work.LSTM_UNITS}
    files = {"train": "train", "dev": "val"}
    for language in ("de", "en"):
        lines = (setting.multi30k / f"test_2016_flickr.lc.norm.tok.{language}").read_bytes().splitlines(keepends=True)
        (folder / f"test.{language}").write_bytes(b"".join(lines[: setting.lstm_sentences]))
    return {
        "name": "peer",
        "model_dir": str(folder),
        "use_cuda": setting.gpu,
        "data": {split: str(setting.multi30k / f"{name}.lc.norm.tok") for split, name in files.items()}
        | {"test": str(folder / "test"), "src": words | {"lang": "de"}, "trg": words | {"lang": "en"}},
        "model": {
            "encoder": side | {"num_layers": 1, "bidirectional": True},
            "decoder": side | {"num_layers": 2, "attention": "luong", "input_feeding": True},
        },
        "training": {
            "batch_size": 64,
            "learning_rate": work.LSTM_RATE,
            "scheduling": "exponential",  # it has no constant schedule
            "decrease_factor": 1.0,
            "clip_grad_norm": 5.0,
            "updates": WARM_UP_STEPS + work.ROUNDS * work.LSTM_STEPS,
            "validation_freq": 10**6,
            "logging_freq": 10**6,
        },
        "testing": {"batch_size": 256, "max_output_length": work.LSTM_OUTPUT, "beam_alpha": 1},
    }


def _shared(args: Any) -> dict[str, Any]:
    return {"device": args.device, "n_gpu": args.n_gpu, "autocast": args.autocast}


def _trainer(model: Any, args: Any) -> Any:
    dev_args = set_validation_args(args.test)
    return TrainManager(0, model, args.model_dir, train_args=args.train, dev_args=dev_args, **_shared(args))


def _copy_of(model: Any) -> Any:
    """Moving the copy puts each LSTM's weights back into the one buffer that cuDNN wants."""
    return copy.deepcopy(model).to(next(model.parameters()).device)


def lstm_trials(turns: Turns, setting: Setting) -> None:
    """It reads its data and builds its vocabularies once a round, which `joeynmt train` would do for each trial."""
    torch.set_num_threads(1)
    wanted = trials.Trials.of_lstm(setting)
    for seed in range(work.ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            config = _config(setting, Path(folder))
            for language in ("de", "en"):
                lines = Path(f"{config['data']['dev']}.{language}").read_bytes().splitlines(keepends=True)
                Path(folder, f"dev.{language}").write_bytes(b"".join(lines[: wanted.validation_pairs]))
            config["data"]["dev"] = f"{folder}/dev"
            config["testing"] |= {"max_output_length": trials.LSTM_OUTPUT, "eval_metrics": ["bleu"]}
            config["training"] |= {
                "batch_size": trials.BATCH_SIZE,
                "updates": wanted.steps,
                "validation_freq": wanted.steps // trials.EVALS,
                "logging_freq": wanted.steps // trials.EVALS,
                "early_stopping_metric": "bleu",
                "keep_best_ckpts": 1,
                "print_valid_sents": [],
            }
            turns.begin()
            args = parse_global_args(config, rank=0, mode="train")
            untrained, train, dev, _ = prepare(args, rank=0, mode="train")
            for rate in wanted.peer_rates(seed):
                own = Path(tempfile.mkdtemp(dir=folder))
                own_args = args._replace(model_dir=own, train=args.train._replace(learning_rate=rate))
                _trainer(_copy_of(untrained), own_args).train_and_validate(train, dev)
            turns.rate(TRIALS, 3600 * wanted.peer_count)


def lstm(turns: Turns, setting: Setting) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        args = parse_global_args(_config(setting, Path(folder)), rank=0, mode="train")
        model, train, dev, test = prepare(args, rank=0, mode="train")
        trainer = _trainer(model, args)
        marks: list[int] = []

        def after_step(*_: Any) -> None:
            done, rest = divmod(trainer.stats.steps + 1 - WARM_UP_STEPS, work.LSTM_STEPS)
            if done >= 0 and not rest:
                if marks:
                    turns.rate(work.TRAINING, trainer.stats.total_tokens - marks[-1])
                marks.append(trainer.stats.total_tokens)
                if done < work.ROUNDS:
                    turns.begin()

        trainer.optimizer.register_step_post_hook(after_step)
        trainer.train_and_validate(train, dev)

    work.forbid(model.decoder.output_layer, model.eos_index)
    for _ in range(work.ROUNDS):
        for name, (width, _) in work.DECODINGS.items():
            turns.begin()
            outputs = predict(model, test, args=args.test._replace(beam_size=width), **_shared(args))[2]
            turns.decoded(name, outputs)
    turns.note_memory()
    turns.figures["million parameters"].append(sum(weight.numel() for weight in model.parameters()) / 1e6)
