"""What a TPU's path is made of, as far as that needs no XLA. tests/xla has the rest."""

from importlib.util import find_spec

import hypothesis
import pytest
import torch
from helpers import CPU
from hypothesis import given
from hypothesis import strategies as st
from small_models import tiny_lstm

from raybench.errors import BadSpec
from raybench.models.contract import Example, Padded
from raybench.optimizers.traced import trace
from raybench.spec.resources import Resources
from raybench.training.accelerators import count, open_accelerator
from raybench.training.packing import lengths_of
from raybench.training.shapes import BatchShape, MicroBatchShapes, filled_sources, filled_targets

lengths = st.lists(st.tuples(st.integers(1, 500), st.integers(1, 90)), min_size=1, max_size=70)


@hypothesis.settings(max_examples=15)
@given(lengths, st.integers(1, 20000), st.sampled_from([1, 4]), st.sampled_from([None, (500, 512)]))
def test_every_example_is_in_one_row_that_fits_one_of_nine_shapes(lengths, most, chips, max_widths):
    batch = [Example([1] * source, [1] * target) for source, target in lengths]
    sample = lengths_of(batch[:9])  # so that the batch has examples unlike any that the shapes were chosen for
    shapes = MicroBatchShapes(sample, (500, 90), [64, 5], max_widths, most, chips)
    pieces = shapes.split_batch(batch)
    assert len(shapes.shapes) <= 9
    assert sorted(example for _, rows in pieces for row in rows for example in row) == sorted(batch)
    for shape, rows in pieces:
        assert shape in shapes.shapes
        assert len(rows) <= shape.rows and shape.rows % chips == 0
        assert all((lengths_of(row).sum(0) <= shape[1:]).all() for row in rows)
        assert shape.rows == chips or shape.rows // chips * (shape.source + shape.target) <= most
        assert not max_widths or (shape.source <= 500 and all(len(row) == 1 for row in rows))


def test_the_studys_batch_is_sixteen_rows_on_each_of_four_chips():
    batch = [Example([1] * 512, [1] * 512)] * 64
    shapes = MicroBatchShapes(lengths_of(batch), (512, 512), [64], None, 16384, 4)
    assert [piece.shape for piece in shapes.split_batch(batch)] == [(64, 512, 512)]


@pytest.mark.parametrize(
    "section",
    [
        {"encoder": "uni", "attention": "none", "reverse_source": True},
        {"encoder": "bi", "attention": "scaled_luong"},
        {"encoder": "gnmt", "attention": "bahdanau", "architecture": "gnmt", "layers": 3},
        {"encoder": "gnmt", "attention": "normed_bahdanau", "architecture": "gnmt_v2", "layers": 3},
    ],
)
def test_filler_rows_and_columns_change_no_loss_or_gradient_of_the_lstm(section):
    model = tiny_lstm(spread=1, **{"layers": 2} | section)
    sources, targets, shape = [[4, 5], [6, 7, 8, 9], [5]], [[7, 8, 9, 3], [3], [4, 3]], BatchShape(5, 7, 6)
    plain = model.loss(Padded.of(sources, CPU.device), Padded.of(targets, CPU.device), 0.1)
    model.fixed_shapes = True
    filled = model.loss(filled_sources(sources, shape), filled_targets(targets, shape), torch.tensor(0.1))
    torch.testing.assert_close(filled, plain)
    torch.testing.assert_close(*(torch.autograd.grad(loss, model.trainable()) for loss in (filled, plain)))


MOMENTS = {"betas": (0.8, 0.9), "eps": 1e-2}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.7, "dampening": 0.2}),
        ("SGD", {"momentum": 0.7, "nesterov": True}),
        ("Adam", MOMENTS),
        ("Adam", MOMENTS | {"amsgrad": True}),
        ("AdamW", MOMENTS),
        ("NAdam", MOMENTS | {"momentum_decay": 0.5}),
        ("NAdam", MOMENTS | {"decoupled_weight_decay": True}),
    ],
)
def test_a_traced_step_gives_torchs_weights_and_state(kind, settings):
    ours, theirs = (torch.nn.Parameter(torch.linspace(-1, 1, 12)) for _ in range(2))
    traced, plain = (getattr(torch.optim, kind)([w], lr=0.1, weight_decay=0.3, **settings) for w in (ours, theirs))
    assert trace(traced, torch.clone)
    torch.manual_seed(0)
    for _ in range(8):
        ours.grad = torch.randn(12)
        theirs.grad = ours.grad.clone()
        traced.step()
        plain.step()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(traced.state[ours], plain.state[theirs])


@pytest.mark.skipif(find_spec("torch_xla") is not None, reason="torch-xla is installed")
def test_without_torch_xla_there_is_no_tpu_and_the_message_installs_it():
    assert count("tpu") == 0
    with pytest.raises(BadSpec, match=r"pip install --constraint constraints-xla.txt '\.\[tpu\]'"):
        open_accelerator("tpu", Resources())
