"""Greedy decoding, sampling and beam search, against slow and plain versions."""

import functools
import itertools
import math
from collections import Counter

import pytest
import torch
import transformers
from helpers import CPU, save_tiny_model
from scipy.stats import chisquare
from small_models import tiny_lstm, trained

from raybench.models import decoding
from raybench.models.constraints import Constraints
from raybench.models.contract import Output, Padded
from raybench.models.families.lstm.model import LstmStepper
from raybench.models.vocabulary import END, START
from raybench.spec.model import Generate
from raybench.training.model_and_data import generate

SOURCES = [[4, 1], [4, 4, 1, 2, 4], [1], [2, 4, 1], [0, 0, 4, 1], [2, 2]]
PENALTIES = [(0, 0), (1, 0), (3, 0), (0, 0.5), (1.5, 0.2)]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def decoded(model, sources, **settings):
    return decoding.generate(model, Padded.of(sources, CPU.device), Generate(**settings))


class Slow:
    """Scores whole outputs of one source, with no batch and no beam."""

    def __init__(self, model, source):
        self.model, self.source = model, Padded.of([source], CPU.device)
        self.after = functools.cache(self._after)

    def _after(self, prefix):
        stepper = LstmStepper(self.model, self.source)
        for token in (START, *prefix):
            logits, attention = stepper.step(torch.tensor([token]))
        return logits[0].log_softmax(0).tolist(), attention[0].tolist()

    def score(self, output, alpha, beta):
        steps = [self.after(output[:length]) for length in range(len(output))]
        log_p = sum(log_ps[token] for (log_ps, _), token in zip(steps, output, strict=True))
        received = [sum(column) for column in zip(*(attention for _, attention in steps), strict=True)]
        return log_p / ((5 + len(output)) / 6) ** alpha + beta * sum(math.log(min(a, 1)) for a in received)


def as_output(tokens):
    return Output(list(tokens[:-1]), False) if tokens[-1] == END else Output(list(tokens), True)


@pytest.fixture(scope="module", params=["standard", "gnmt_v2"])
def five_tokens(request):
    model = tiny_lstm(words=1, units=10, spread=1.5, architecture=request.param).eval()
    with torch.no_grad():
        return model, [Slow(model, source) for source in SOURCES]


def test_a_wide_beam_equals_exhaustive_search(five_tokens):
    model, slow = five_tokens
    sequences = (tokens for length in range(1, 5) for tokens in itertools.product(range(5), repeat=length))
    outputs = [tokens for tokens in sequences if END not in tokens[:-1] and (tokens[-1] == END or len(tokens) == 4)]
    found = []
    for alpha, beta in PENALTIES:
        expected = [as_output(max(outputs, key=lambda output: one.score(output, alpha, beta))) for one in slow]
        settings = {"beam_width": 400, "length_penalty": alpha, "coverage_penalty": beta, "max_new_tokens": 4}
        found.append(decoded(model, SOURCES, method="beam", **settings))
        assert found[-1] == expected
    # Beams, and each penalty, must have made a difference.
    assert decoded(model, SOURCES, max_new_tokens=4) != found[0] not in (found[2], found[3])


@pytest.mark.parametrize(("width", "alpha"), [(2, 0), (3, 1), (7, 2)])
def test_a_narrow_beam_equals_a_plain_one_that_never_stops_early(five_tokens, width, alpha):
    model, slow = five_tokens
    expected = []
    for source, one in zip(SOURCES, slow, strict=True):
        score, beam, finished = functools.partial(one.score, alpha=alpha, beta=0), [()], []
        for _ in range(2 * len(source)):
            chosen = sorted(((*tokens, token) for tokens in beam for token in range(5)), key=score)[-width:]
            finished += [tokens for tokens in chosen if tokens[-1] == END]
            beam = [tokens for tokens in chosen if tokens[-1] != END]
        expected.append(as_output(max(finished + beam, key=score)))
    assert decoded(model, SOURCES, method="beam", beam_width=width, length_penalty=alpha) == expected


def test_greedy_takes_each_likeliest_token_and_finished_sentences_cost_nothing(five_tokens):
    model, slow = five_tokens
    expected = []
    for source, one in zip(SOURCES, slow, strict=True):
        tokens = ()
        while END not in tokens and len(tokens) < 2 * len(source):
            tokens = (*tokens, max(range(5), key=one.after(tokens)[0].__getitem__))
        expected.append(tokens)
    rows = []
    with model.logits.register_forward_hook(lambda module, inputs, logits: rows.append(len(logits))):
        assert decoded(model, SOURCES) == list(map(as_output, expected))
    assert sum(rows) == sum(map(len, expected))


def test_samples_follow_the_models_distribution_at_that_temperature():
    model = tiny_lstm(words=1, spread=0.9).eval()
    slow, draws = Slow(model, SOURCES[0]), 500
    settings = {"method": "sample", "temperature": 2.5, "max_new_tokens": 2}
    counts = Counter(tuple(decoded(model, SOURCES[:1], seed=seed, **settings)[0].ids) for seed in range(draws))

    def shares(*prefix):
        return (torch.tensor(slow.after(prefix)[0], dtype=torch.float64) / 2.5).softmax(0).tolist()

    expected = {(): shares()[END]}
    for first, second in itertools.product(set(range(5)) - {END}, range(5)):
        expected[(first,) if second == END else (first, second)] = shares()[first] * shares(first)[second]
    assert chisquare([counts[key] for key in expected], [draws * p for p in expected.values()]).pvalue > 0.01


def test_the_same_keys_drive_both_families(model):
    with torch.enable_grad():
        model_and_data, _ = trained(model)
    sources = [example.source for example in model_and_data.examples["test"]][:6]

    def outputs(sources=sources, **settings):
        return generate(model_and_data.model, sources, Generate(max_new_tokens=12, **settings), CPU)

    greedy = outputs()
    assert outputs(method="beam", beam_width=1, length_penalty=2, coverage_penalty=0.3) == greedy
    assert outputs(method="sample", temperature=1e-6) == greedy
    assert greedy != outputs(method="sample") == outputs(method="sample") != outputs(method="sample", seed=1)
    assert outputs(method="beam", length_penalty=4) != outputs(method="beam")
    for settings in ({"method": "sample"}, {"method": "beam", "beam_width": 3, "coverage_penalty": 0.2}):
        assert outputs(**settings) == [outputs([source], **settings)[0] for source in sources]


def test_t5s_beam_finds_outputs_as_likely_as_those_of_transformers(tiny_t5):
    with torch.enable_grad():
        model_and_data, _ = trained({"pretrained": str(tiny_t5)})
    model, sources = model_and_data.model, [example.source for example in model_and_data.examples["test"]][:4]
    end, source = model.tokenizer.eos_token_id, Padded.of(sources, CPU.device)
    # At this width and length, both are exhaustive.
    settings = {"max_new_tokens": 2, "num_beams": model.vocabulary_size, "length_penalty": 0.0}
    theirs = model.network.generate(source.ids, attention_mask=source.mask, **settings)[:, 1:].tolist()
    ours = decoded(model, sources, method="beam", beam_width=model.vocabulary_size, max_new_tokens=2)
    assert [output.ids for output in ours] == [row[: row.index(end)] if end in row else row for row in theirs]


CONSTRAINTS = [
    {"no_repeat_ngram_size": 1, "min_new_tokens": 10},
    {"no_repeat_ngram_size": 2, "min_new_tokens": 10},
    {"repetition_penalty": 3.0, "min_new_tokens": 10},
    {"repetition_penalty": 0.5},
    {"min_new_tokens": 9},
    {"no_repeat_ngram_size": 3, "repetition_penalty": 1.3, "min_new_tokens": 12},
]


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_constrained_outputs_are_those_of_transformers_on_the_saved_model(kind, tmp_path):
    with torch.enable_grad():
        model_and_data, _ = trained({"pretrained": str(save_tiny_model(tmp_path / "start", kind))})
    model, sources = model_and_data.model, [example.source for example in model_and_data.examples["test"]][:5]
    source = Padded.of(sources, CPU.device)
    [prompt, *_] = model.preceding_tokens(source)
    assert len(prompt) == {"t5": 1, "bart": 2}[kind]
    for method in ({"max_new_tokens": 14}, {"max_new_tokens": 14, "method": "beam", "beam_width": 3}):
        found = {str(decoded(model, sources, **method))}
        for constraints in CONSTRAINTS:
            model.save(tmp_path / "saved", Generate(**method, **constraints))
            config = transformers.GenerationConfig.from_pretrained(tmp_path / "saved")
            rows = model.network.generate(source.ids, attention_mask=source.mask, generation_config=config)
            theirs = [
                row[: row.index(model.end)] if model.end in row else row for row in rows[:, len(prompt) :].tolist()
            ]
            ours = decoded(model, sources, **method, **constraints)
            assert [output.ids for output in ours] == theirs
            found.add(str(ours))
        assert len(found) >= 4  # so the constraints have made a difference


def test_prompts_of_any_length_count_as_in_transformers_processors():
    torch.manual_seed(0)
    prompts = [torch.randint(4, (length,)).tolist() for length in (1, 2, 9, 30)]
    sentences = torch.tensor([3, 0, 0, 2, 1])
    for size, length in itertools.product((1, 2, 3, 5), (0, 1, 6)):
        settings = Generate(no_repeat_ngram_size=size, repetition_penalty=1.7, min_new_tokens=1)
        scores, generated = torch.randn(5, 6), torch.randint(4, (5, length))
        ours = Constraints(settings, prompts, 5, CPU.device).apply(scores, sentences, generated)
        for row, sentence in enumerate(sentences.tolist()):
            processors = [
                transformers.RepetitionPenaltyLogitsProcessor(1.7),
                transformers.NoRepeatNGramLogitsProcessor(size),
                transformers.MinNewTokensLengthLogitsProcessor(len(prompts[sentence]), 1, 5),
            ]
            history = torch.tensor([prompts[sentence] + generated[row].tolist()])
            assert torch.equal(ours[row], transformers.LogitsProcessorList(processors)(history, scores[[row]])[0])


@pytest.mark.parametrize("method", ["greedy", "sample", "beam"])
def test_an_lstm_keeps_to_the_constraints_by_every_method(five_tokens, method):
    model, _ = five_tokens

    def obey(**constraints):
        rows = [output.ids for output in decoded(model, SOURCES, method=method, max_new_tokens=9, **constraints)]
        return all(len(ids) >= 7 and len(set(itertools.pairwise(ids))) == len(ids) - 1 for ids in rows)

    assert obey(no_repeat_ngram_size=2, min_new_tokens=7) and not obey()
