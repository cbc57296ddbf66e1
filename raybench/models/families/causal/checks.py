"""Finds out, on two short texts, whether a network is causal and which fast paths compute what it does itself."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raybench.errors import BadSpec
from raybench.fast_paths import SelfCheck, require_close
from raybench.models.contract import Padded, cross_entropy
from raybench.models.families.causal import losses
from raybench.models.families.causal.steppers import CachedStepper

_CPU = torch.device("cpu")
_PROMPTS = [[11, 12, 13, 14], [15, 16]]
_TARGETS = [[17, 18, 19], [20, 21, 22]]


class FastPaths(NamedTuple):
    """Says which fast paths suit a network."""

    packing: bool = False
    fused_output: bool = False
    cache: bool = False


_known: dict[str, FastPaths] = {}  # by the network's config


@torch.no_grad()
def fast_paths_of(network: Any) -> FastPaths:
    """Checks a network that is on the CPU and in evaluation mode. Raises BadSpec if it isn't causal."""
    key = network.config.to_json_string()
    if key not in _known:
        plain = _plain_logits(network)
        fused = _has_plain_output(network)
        may_pack = losses.attends_to_all_before(network, tokens=8)
        packing = may_pack and SelfCheck(packing_name(network), lambda: _check_packing(network, plain, fused)).passes()
        cache = SelfCheck(cache_name(network), lambda: _check_cache(network, plain)).passes()
        _known[key] = FastPaths(packing, fused, cache)
    return _known[key]


def packing_name(network: Any) -> str:
    """Returns the name under which packing on a CPU is recorded, and can be turned off."""
    return f"{network.config.model_type}'s loss on a CPU"


def cache_name(network: Any) -> str:
    """Returns the same for decoding with a key-value cache."""
    return f"decoding {network.config.model_type} with a cache"


def _plain_logits(network: Any) -> Tensor:
    """Returns the targets' logits, (2, 3, vocabulary), with each text run by itself."""

    def logits_of(ids: list[int]) -> Tensor:
        row = torch.tensor([ids])
        logits: Tensor = network(input_ids=row, attention_mask=torch.ones_like(row), use_cache=False).logits[0]
        return logits

    texts = zip(_PROMPTS, _TARGETS, strict=True)
    plain = torch.stack([logits_of(prompt + target[:-1])[len(prompt) - 1 :] for prompt, target in texts])
    other_future = logits_of(_PROMPTS[0] + _TARGETS[1][:-1])[len(_PROMPTS[0]) - 1]
    if (other_future - plain[0, 0]).abs().max() > 1e-4 * plain[0, 0].abs().max():
        problem = f"a {network.config.model_type} model reads ahead in its text, so it would see each target."
        raise BadSpec("model.pretrained", f"{problem} Give a causal language model, such as distilbert/distilgpt2.")
    return plain


def _has_plain_output(network: Any) -> bool:
    """Tells whether the logits are a product without bias that the network leaves as it is, even where it is large."""
    output_layer = network.get_output_embeddings()
    if type(output_layer) is not nn.Linear or output_layer.bias is not None:
        return False
    large = torch.linspace(-1000, 1000, output_layer.out_features)[None, None]
    row = torch.tensor([_PROMPTS[0][:1]])
    with output_layer.register_forward_hook(lambda *_: large.clone()):
        return torch.equal(network(input_ids=row, attention_mask=torch.ones_like(row), use_cache=False).logits, large)


@torch.no_grad()
def _check_packing(network: Any, plain: Tensor, fused: bool) -> None:
    source, target = Padded.of(_PROMPTS, _CPU), Padded.of(_TARGETS, _CPU)
    found = []
    with network.register_forward_hook(lambda _, inputs, output: found.append(output.logits)):
        losses.packed_loss(network, source, target, 0.0, fused=False)
    loss = losses.packed_loss(network, source, target, 0.1, fused=fused)
    require_close([found[0].view_as(plain), loss], [plain, cross_entropy(plain, target.ids, 0.1)])


@torch.no_grad()
def _check_cache(network: Any, plain: Tensor) -> None:
    """Takes three steps, between which the rows are swapped and then duplicated as in a beam search."""
    stepper = CachedStepper(network, Padded.of(_PROMPTS, _CPU), end=0, max_positions=8, fixed_length=None)
    rows = torch.arange(2)
    for position, kept in enumerate(torch.tensor([[1, 0], [0, 0], [0, 1]])):
        logits, _ = stepper.step(torch.tensor(_TARGETS)[rows, position - 1])
        require_close([logits], [plain[rows, position]])
        stepper.keep(kept)
        rows = rows[kept]
