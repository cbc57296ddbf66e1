"""LoRA on XLA, against the same training on a plain CPU."""

import pytest
from helpers import CPU, model_and_recipe

from raybench.models import registry as models
from raybench.training.accelerators.xla.monitor import compiles
from raybench.training.model_and_data import ModelAndData
from raybench.training.trainer import Trainer


def test_adapters_of_two_ranks_train_as_on_a_cpu_and_another_seed_compiles_nothing(xla, small_t5, tmp_path):
    changes = small_t5 | {"model.lora": {"rank": 2}, "optimizers.adam.fixed.lr": 0.02, "metrics": "loss"}
    (on_xla, recipe), (plain, _) = model_and_recipe(changes, xla), model_and_recipe(changes)

    def loss_after_training(loaded, recipe):
        assert loaded.switch_to(recipe.model)
        trainer = Trainer(loaded, recipe)
        trainer.train(3)
        return trainer.evaluate(recipe.metrics).scores["loss"]

    wider = recipe.with_params({"model.lora.rank": 4})
    losses = [loss_after_training(on_xla, each) for each in (recipe, wider, wider)]
    before = compiles()
    reseeded = wider.model_copy(update={"seed": 1, "hyperparameters": wider.hyperparameters | {"lr": 0.01}})
    losses.append(loss_after_training(on_xla, reseeded))
    assert compiles() == before
    expected = [loss_after_training(plain, each) for each in (recipe, wider, wider, reseeded)]
    assert losses == pytest.approx(expected, rel=1e-4) and len(set(expected)) == 3

    models.save(on_xla.model, wider.model, recipe.generate, [], tmp_path)
    saved = ModelAndData(wider.model, plain.dataset, CPU, models.load(tmp_path)[0])
    assert saved.loss("validation") == pytest.approx(losses[-1], rel=1e-4)
