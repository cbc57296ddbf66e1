"""Answers the keys that people know from transformers with what raybench has in their place."""

_LEARNING_RATE = (
    "The learning rate is `lr`, and is tuned unless you fix it, as in "
    "`optimizers: {name: adamw, fixed: {lr: 5e-5}}` with `modes: default`. Its range is `search.space.lr`."
)
_BATCH = "Set train.batch_size to the whole batch, over all devices and accumulation steps."
_EVALUATIONS = "Set train.evals, the number of evaluations in a training. Each also logs the training loss."
_CHECKPOINTS = "The best weights are always kept. resources.checkpoint_every and resources.disk govern checkpoints."
_PRECISION = "Set resources.precision to bf16 or fp32. There is no fp16."
_OBJECTIVE = "Set search.objective. Its direction is known, and the weights that are best by it are kept."
_NO_SECTION = "Its keys are divided between the sections train, optimizers, generate and resources."


def _fixed(name: str) -> str:
    return f"It is an optimizer's `{name}`: put that into the entry's `fixed` or `space`, under `optimizers`."


# Several keys may share a line, with spaces between them.
_ADVICE = {
    # TrainingArguments
    "learning_rate": _LEARNING_RATE,
    "gradient_accumulation_steps": f"{_BATCH} It is split as needed, into pieces of resources.micro_batch_tokens.",
    "per_device_train_batch_size train_batch_size": _BATCH,
    "per_device_eval_batch_size eval_batch_size eval_accumulation_steps auto_find_batch_size": (
        "Batches are split as needed, into pieces of resources.micro_batch_tokens."
    ),
    "num_train_epochs num_epochs": "Use train.epochs.",
    "max_steps": "Use train.steps.",
    "lr_scheduler_type": "Use train.schedule: constant, warmup, linear, cosine, inverse_sqrt and more.",
    "max_grad_norm": "Use train.clip.",
    "label_smoothing_factor": "Use train.label_smoothing.",
    "optim": "Use `optimizers`, as in `optimizers: adamw`.",
    "adam_beta1": _fixed("beta1"),
    "adam_beta2": _fixed("beta2"),
    "adam_epsilon": _fixed("eps"),
    "seed data_seed": "Use `seeds`, at the top of the spec. Each sets the split, the weights and the batch order.",
    "eval_strategy evaluation_strategy eval_steps logging_strategy logging_steps": _EVALUATIONS,
    "save_strategy save_steps save_total_limit load_best_model_at_end": _CHECKPOINTS,
    "metric_for_best_model greater_is_better": _OBJECTIVE,
    "bf16 fp16 tf32 torch_dtype": _PRECISION,
    "use_cpu no_cuda": "Set resources.device to cpu.",
    "output_dir logging_dir overwrite_output_dir": "Give the command --out DIR.",
    "resume_from_checkpoint": "Run the same command again, with the same --out. It resumes by itself.",
    "run_name": "Use `name`, at the top of the spec.",
    "report_to": (
        "Every run is recorded in MLflow, at tracking.uri. For TensorBoard or Weights & Biases, give "
        "raybench.run Ray Tune's logger in `callbacks`, as docs/extending.md shows."
    ),
    "predict_with_generate compute_metrics": "List the `metrics`. Outputs are generated for any that reads them.",
    "group_by_length dataloader_num_workers": "Remove it. Text is tokenized once, and batches are split by length.",
    "do_train do_eval do_predict": "Remove it. A run trains, validates and tests. `raybench evaluate` only tests.",
    "push_to_hub": "raybench uploads nothing. A saved pretrained model is a folder that `from_pretrained` opens.",
    "training_args training_arguments": _NO_SECTION,
    # GenerationConfig
    "generation_config generation": "Use the section `generate`.",
    "num_beams generation_num_beams": "Set generate.method to beam, and generate.beam_width.",
    "do_sample": "Set generate.method to sample.",
    "top_k top_p": "Sampling draws from the whole softmax. Lower generate.temperature to sharpen it.",
    "early_stopping": "A beam search stops once no hypothesis can win. For training, `strategies` stop trials early.",
    "max_length generation_max_length": (
        "generate.max_new_tokens limits outputs, and model.max_source_tokens and model.max_target_tokens cut pairs."
    ),
    "min_length": "Use generate.min_new_tokens.",
    "gradient_checkpointing": "Remove it. It is turned on when memory is short.",
    # LoraConfig
    "peft_config lora_config use_peft": "Use model.lora, with rank, alpha, dropout and modules.",
    "r lora_r lora_rank": "LoRA's is model.lora.rank.",
    "lora_alpha": "Use model.lora.alpha.",
    "lora_dropout": "Use model.lora.dropout.",
    "target_modules lora_target_modules": "Use model.lora.modules.",
    # The example scripts' arguments
    "model_name_or_path model_name": "Use model.pretrained.",
    "model_revision": "Use model.revision.",
    "max_source_length max_input_length": "Use model.max_source_tokens.",
    "max_target_length": "Use model.max_target_tokens.",
    "dataset_name": "Use data.hub, or data.name for a corpus from `raybench list`.",
    "dataset_config_name": "Use data.config.",
    "train_file validation_file test_file": "Give their folder as data.path. data.splits can name each split's file.",
    "source_lang text_column": "Use data.source.",
    "target_lang summary_column": "Use data.target.",
    "source_prefix": "Use data.prefix.",
    "max_train_samples": "Use data.limit.train.",
    "max_eval_samples": "Use data.limit.validation.",
    "max_predict_samples": "Use data.limit.test.",
}
_BY_KEY = {key: advice for keys, advice in _ADVICE.items() for key in keys.split()}
# Optimizers take these, so they are out of place only in a section of the spec.
_OF_OPTIMIZERS = {"lr": _LEARNING_RATE, "weight_decay": _fixed("weight_decay")}


def in_our_terms(key: object, *, in_section: bool = False) -> str | None:
    """Returns a message that names our key for one of Hugging Face's, which may be dotted, or else None."""
    name = str(key).rpartition(".")[2]
    advice = _BY_KEY.get(name) or (_OF_OPTIMIZERS.get(name) if in_section else None)
    return advice and f"unknown key {name!r}. {advice}"
