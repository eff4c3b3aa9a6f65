import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from kgfast.ops import linear_cross_entropy
from tests.ops.references import BAD_IDS, assert_near, compute_gradients


def create_inputs(device, rows=9, width=6, classes=7, bias=True):
    leaves = [torch.randn(rows, width), torch.randn(classes, width) / width**0.5]
    x, w = (leaf.to(device).requires_grad_() for leaf in leaves)
    b = torch.randn(classes, device=device, requires_grad=True) if bias else None
    return x, w, torch.randint(classes, (rows,), device=device), b


def compute_reference(x, w, target, b, **options):
    scores = F.linear(x.double(), w.double(), None if b is None else b.double())
    return F.cross_entropy(scores, target, **options)


def assert_matches_torch(x, w, target, b, tolerance=2e-5, **options):
    actual, expected = (
        linear_cross_entropy(x, w, target, b, **options),
        compute_reference(x, w, target, b, **options),
    )
    assert_near([actual], [expected], tolerance)
    upstream = torch.rand_like(expected) + 0.5
    both = (compute_gradients((loss * upstream).sum(), (x, w, b)) for loss in (actual, expected))
    assert_near(*both, tolerance)


@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70), st.integers(2, 250)),
    bias=st.booleans(),
    smoothing=st.sampled_from([0.0, 0.1]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    thread_count=st.integers(1, 3),
)
@example(shape=(530, 33, 300), bias=True, smoothing=0.1, reduction="mean", thread_count=2)
@example(shape=(5, 600, 97), bias=False, smoothing=1.0, reduction="none", thread_count=3)
def test_matches_torch(backend, threads, shape, bias, smoothing, reduction, thread_count):
    threads(thread_count)
    x, w, target, b = create_inputs(backend, *shape, bias)
    target[1::4] = -100
    assert_matches_torch(x, w, target, b, label_smoothing=smoothing, reduction=reduction)


def test_ignore_index_may_be_a_class(backend):
    assert_matches_torch(*create_inputs(backend, rows=40), ignore_index=3)


def test_large_and_masked_scores(backend):
    x, w, target, b = create_inputs(backend, classes=300)
    with torch.no_grad():
        x *= 200
        b[100:] = -torch.inf
    assert_matches_torch(x, w, target % 100, b, tolerance=2e-4)


def test_nan_reaches_the_loss(backend):
    x, w, target, b = create_inputs(backend)
    w.data[3, 2] = torch.nan
    assert linear_cross_entropy(x, w, target, b).isnan()
    with torch.autocast(backend, torch.bfloat16):
        assert linear_cross_entropy(x, w, target, b).isnan()


def test_nothing_to_average(backend):
    for rows in (0, 4):
        x, w, target, b = create_inputs(backend, rows=rows)
        loss = linear_cross_entropy(x, w, target.fill_(-100), b)
        assert loss.isnan()
        assert not any(gradient.any() for gradient in compute_gradients(loss, (x, w, b)))


def test_an_empty_batch_has_zero_gradients_under_autocast(backend):
    """The weight is large enough for a GPU to store its bfloat16 copy in the gradient."""
    x, w, target, b = create_inputs(backend, rows=0, width=32, classes=64)
    with torch.autocast(backend, torch.bfloat16):
        loss = linear_cross_entropy(x, w, target, b, reduction="sum")
    assert not any(gradient.any() for gradient in compute_gradients(loss, (x, w, b)))


def test_strided_and_batched_inputs(backend):
    x, w, target, b = create_inputs(backend, rows=24, width=10, classes=14)
    assert_matches_torch(x[::2, 1:6], w.T.contiguous().T[::2, ::2], target[::2] % 7, b[::2])
    batched = linear_cross_entropy(
        x.view(4, 6, 10), w, target.view(4, 6).int(), b, reduction="none"
    )
    assert_near([batched], [compute_reference(x, w, target, b, reduction="none").view(4, 6)])


def test_low_precision(backend):
    x, w, target, b = create_inputs(backend, rows=540, width=75, classes=610)
    with torch.autocast(backend, torch.bfloat16):
        assert linear_cross_entropy(x, w, target, b).dtype == torch.float32
        assert_matches_torch(x, w, target, b, tolerance=1e-2)
    x, w, b = (tensor.detach().bfloat16().requires_grad_() for tensor in (x, w, b))
    assert linear_cross_entropy(x, w, target, b).dtype == torch.bfloat16
    assert_matches_torch(x, w, target, b, tolerance=2e-2)


def test_scaling_accumulation_and_repeated_backward(backend):
    x, w, target, b = create_inputs(backend)
    expected = compute_gradients(compute_reference(x, w, target, b), (x, w, b))
    loss = linear_cross_entropy(x, w, target, b)
    (3 * loss).backward(retain_graph=True)
    loss.backward(retain_graph=True)
    loss.backward()
    assert_near([x.grad, w.grad, b.grad], [5 * gradient for gradient in expected])


@pytest.mark.parametrize("trainable_index", range(3))
def test_frozen_inputs(backend, trainable_index):
    x, w, target, b = create_inputs(backend, classes=200)
    leaves = [leaf.requires_grad_(i == trainable_index) for i, leaf in enumerate((x, w, b))]
    losses = (linear_cross_entropy(x, w, target, b), compute_reference(x, w, target, b))
    assert_near(*(compute_gradients(loss, [leaves[trainable_index]]) for loss in losses))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(backend, mode):
    arguments = create_inputs(backend, classes=300)
    with mode():
        loss = linear_cross_entropy(*arguments)
        assert not loss.requires_grad
        assert_near([loss], [compute_reference(*arguments)])


def test_exposes_log_sum_exp(backend):
    x, w, target, b = create_inputs(backend, classes=200)
    _, log_sum_exp, *_ = torch.ops.kgfast.softmax_loss(
        x, w, b, target[:, None], x.new_ones(9), 0.0, -100, False, [False] * 3
    )
    assert_near([log_sum_exp], [F.linear(x, w, b).logsumexp(1)])


def test_double_backward_is_refused(device):
    x, *rest = create_inputs(device)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(linear_cross_entropy(x, *rest), x, create_graph=True)


@pytest.mark.parametrize("bad", BAD_IDS)
def test_bad_target(backend, bad):
    x, w, target, b = create_inputs(backend)
    with pytest.raises(IndexError, match=rf"{bad} .* \[0, 7\)"):
        linear_cross_entropy(x, w, target.index_fill(0, target[:1], bad), b)
    assert_matches_torch(x, w, target, b)


def test_bad_arguments(device):
    x, w, target, b = create_inputs(device)
    for arguments, error, message in [
        ((x, w[:, :5], target), ValueError, r"weight must have shape \[\*, 6\]"),
        ((x, w, target, b[:3]), ValueError, "bias"),
        ((x, w, target[:3]), ValueError, "one class index"),
        ((x, w[:0], target), ValueError, "at least one row"),
        ((x, w, target.float()), TypeError, "integers"),
        ((x.double(), w.double(), target), TypeError, "float64"),
    ]:
        with pytest.raises(error, match=message):
            linear_cross_entropy(*arguments)
