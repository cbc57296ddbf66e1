"""The peer's side of the whole search: `Trainer.hyperparameter_search`, with Optuna's median pruner.

python -m versus.optuna_search FOLDER    # reads task.json there, and writes evaluations.json
"""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import optuna
import transformers

from raybench.models.contract import Example
from versus import work
from versus.huggingface import trainer_for


def search(task: dict[str, Any], folder: Path) -> None:
    train, validation = ([[Example(*pair) for pair in batch] for batch in task[key]] for key in ("train", "validation"))
    evaluations, numbers = [], []

    class Trainer(transformers.Seq2SeqTrainer):
        """Its own validation loss is a mean of batches' means. This is the mean over tokens, as raybench's is."""

        def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
            loss, *rest = super().prediction_step(model, inputs, *args, **options)
            return loss * (inputs["labels"] != -100).sum() / work.target_tokens(validation) * len(validation), *rest

    def space(trial: optuna.Trial) -> dict[str, float]:
        numbers.append(trial.number)
        rate = task["rates"][trial.number]
        return {"learning_rate": trial.suggest_float("learning_rate", rate, rate)}

    def objective(metrics: dict[str, float]) -> float:
        if math.isfinite(metrics["eval_loss"]):
            evaluations.append((metrics["eval_loss"], numbers[-1], trainer.state.global_step, time.time()))
        return metrics["eval_loss"]

    setting = work.Setting(folder, task["pretrained"], task["gpu"])
    arguments = trainer_for(setting, train, str(folder), eval_strategy="steps", eval_steps=task["eval_steps"])
    arguments["model_init"] = lambda: transformers.AutoModelForSeq2SeqLM.from_pretrained(
        setting.pretrained, dropout_rate=0.0
    )
    trainer = Trainer(**arguments, eval_dataset=validation)  # type: ignore[arg-type]
    pruner = optuna.pruners.MedianPruner(n_startup_trials=2)  # by default it would prune none of the first five
    trainer.hyperparameter_search(space, objective, n_trials=len(task["rates"]), backend="optuna", pruner=pruner)
    (folder / "evaluations.json").write_text(json.dumps(evaluations))


if __name__ == "__main__":
    search(json.loads(Path(sys.argv[1], "task.json").read_text()), Path(sys.argv[1]))
