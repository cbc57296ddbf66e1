"""The side of TRL: its SFTTrainer with peft's LoRA, with the loss on completions and no gradient checkpointing."""

import itertools
import tempfile

import datasets
import peft
import torch
import transformers
import trl

from versus import work
from versus.huggingface import Timer
from versus.turns import Turns
from versus.work import Batches, Setting

# A CPU accumulates the gradients of single examples, which pads nothing. Four at once were slower and larger.
ROWS_ON_CPU = 1


def train(turns: Turns, setting: Setting, wanted: Batches, *, bf16_on_cpu: bool = False) -> None:
    """It gets raybench's tokens, in batches of like lengths."""
    torch.set_num_threads(1)
    rounds = work.rounds_of_batches(setting, wanted)
    examples = [
        {"input_ids": source + target, "completion_mask": [0] * len(source) + [1] * len(target)}
        for batch in itertools.chain(*rounds)
        for source, target in batch
    ]
    rows = wanted.size if setting.gpu else ROWS_ON_CPU
    model = transformers.AutoModelForCausalLM.from_pretrained(setting.causal, dtype=torch.float32)
    adapter = peft.LoraConfig(
        r=work.LORA_RANK, lora_alpha=work.LORA_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=wanted.size // rows,
            train_sampling_strategy="sequential",
            completion_only_loss=True,
            activation_checkpointing=False,
            learning_rate=work.LORA_RATE,
            lr_scheduler_type="constant",
            bf16=torch.cuda.is_bf16_supported(including_emulation=False) if setting.gpu else bf16_on_cpu,
            use_cpu=not setting.gpu,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        dataset = datasets.Dataset.from_list(examples)
        timer = Timer(turns, rounds)
        trl.SFTTrainer(model, arguments, train_dataset=dataset, peft_config=adapter, callbacks=[timer]).train()
    turns.note_memory()


def train_in_bf16(turns: Turns, setting: Setting, wanted: Batches) -> None:
    """TRL's default precision, which is quick only on a CPU with instructions for it. raybench's stays fp32."""
    train(turns, setting, wanted, bf16_on_cpu=True)
