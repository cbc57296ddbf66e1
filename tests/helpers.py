"""Small real models, specs and runs for the tests."""

import csv
import io
import random
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import torch

from raybench import cli
from raybench.corpora import grammar
from raybench.corpora.dataset import by_fingerprint
from raybench.engine.opening import open_journal
from raybench.engine.plan import make_plan, prepare, recipe_for
from raybench.engine.progress import ProgressTracker
from raybench.engine.resuming import as_begun, last_start, recorded_in
from raybench.engine.scheduler import JobScheduler
from raybench.executors.layout import SlotLayout
from raybench.report.evidence import Evidence
from raybench.report.standing import chosen_model
from raybench.results.csv_files import write_csv_files
from raybench.results.folder import ResultsFolder
from raybench.spec import loading
from raybench.storage.inputs import Inputs
from raybench.storage.stores import Directory
from raybench.training.accelerators import Accelerator
from raybench.training.jobs import Reply
from raybench.training.model_and_data import ModelAndData
from raybench.training.worker import Worker

CPU = Accelerator(torch.device("cpu"))

TINY = {
    "name": "tiny",
    "data": {"name": "synthetic-en-de", "limit": {"train": 120, "validation": 12, "test": 12}},
    "model": {"family": "lstm", "units": 12, "layers": 1, "encoder": "uni", "vocabulary": "words"},
    "optimizers": ["adam"],
    "strategies": ["asha"],
    "train": {"steps": 9, "batch_size": 8, "evals": 9},
    "search": {"budget": 3},
    "generate": {"max_new_tokens": 8},
    "metrics": ["bleu"],
    "resources": {"device": "cpu"},
}


def save_tiny_model(folder, kind):
    """A randomly initialised Hugging Face model, with a tokenizer for the synthetic corpus."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

    words = Tokenizer(models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    texts = [side for pair in grammar.generate()["train"] for side in pair[:2]] + ["translate English to German:"]
    words.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=["<pad>", "</s>", "<unk>", "<s>"]))
    template = "$A </s>" if kind == "t5" else "<s> $A </s>"
    words.post_processor = processors.TemplateProcessing(template, special_tokens=[("</s>", 1), ("<s>", 3)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", bos_token="<s>"
    )
    shared = {"vocab_size": len(tokenizer), "d_model": 16, "pad_token_id": 0, "eos_token_id": 1}
    if kind == "t5":
        config = transformers.T5Config(**shared, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0)
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        sides = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
        config = transformers.AutoConfig.for_model(
            kind, **shared, **sides, bos_token_id=3, decoder_start_token_id=1, max_position_embeddings=64
        )
        config.encoder_layerdrop = config.decoder_layerdrop = 0.0
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def model_and_recipe(overrides, accelerator=CPU):
    spec, datasets, optimizers = prepare(loading.load(TINY, overrides))
    dataset = next(iter(datasets.values()))
    return ModelAndData(spec.model, dataset, accelerator), recipe_for(spec, dataset, optimizers[0], spec.seeds[0])


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


class Killed(BaseException):
    pass


def run_in_process(out, overrides, *, lanes=1, order=0, stop_after=None, watch=lambda job: None, hear=None, show=None):
    """A whole experiment without Ray. Up to `lanes` jobs are out, and come back in an order drawn from `order`.

    `hear` is given each job and report before the coordinator is. It may raise `Killed`. `show` is given the progress.
    """
    torch.set_num_threads(1)  # as a worker has. A module's fixture runs before the one that sees to this
    recorded = recorded_in(ResultsFolder(out))
    plan = make_plan(prepare(as_begun(loading.load(TINY, overrides), recorded)), last_start=last_start(recorded))
    inputs = Inputs(by_fingerprint(plan.datasets.values()))
    folder, every = ResultsFolder(out), plan.spec.resources.checkpoint_every
    workers = [Worker(CPU, inputs, Directory(folder.checkpoints), every, slot) for slot in range(lanes)]
    dice, jobs, served = random.Random(order), [], 0

    def send(report):
        if hear:
            hear(job, report)
        if report.last:
            watch(job)
            if served == stop_after:  # as in a kill: the checkpoint is written, and the news is lost
                raise Killed
        return Reply(save=scheduler.receive(job, report))

    with folder.claimed():
        journal = open_journal(plan, SlotLayout("cpu", lanes, 1, 1), folder)
        scheduler = JobScheduler(plan, journal, ProgressTracker(plan, show).update if show else lambda scheduler: None)
        while True:
            while len(jobs) < lanes and (job := scheduler.next_job()):
                jobs.append(job)
            if not jobs:
                break
            job = jobs.pop(dice.randrange(len(jobs)))
            try:
                dice.choice(workers).run(job, send)
            except Killed:
                return journal
            served += 1
        assert scheduler.finished
        scheduler.close()
        write_csv_files(journal)
    return journal


def chosen(results, dataset="synthetic-en-de"):
    """The search and the final of the model that the answer names."""
    return chosen_model(Evidence(results), dataset)


def read_csv(path, without=()):
    with path.open(encoding="utf-8", newline="") as file:
        return [{key: value for key, value in row.items() if key not in without} for row in csv.DictReader(file)]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments):
    """The command line, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = cli.execute(cli.parser().parse_args(list(map(str, arguments))))
    return Outcome(status, out.getvalue(), err.getvalue())
