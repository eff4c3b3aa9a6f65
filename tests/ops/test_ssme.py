import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from kgfast import ops
from kgfast.ops.backends.kernels import Dropout
from kgfast.ops.core.registry import get_backend
from tests.ops import references
from tests.ops.references import BAD_IDS, assert_near, compute_gradients

FORMS = ["paper", "projected", "gated"]


def create_inputs(device, form="gated", rows=9, d=6, k=5, classes=7, maximum=3, gates=1, layers=1):
    recurrent = [(gates * k, k), (gates * k,)]
    shapes = [(7, d), (7, d), (gates * k, d), *recurrent]
    shapes += [(classes, k if form == "paper" else d), (classes,)]
    shapes += [(d, k), (7, d)][: FORMS.index(form)] + [(gates * k, k), *recurrent] * (layers - 1)
    tensors = [(torch.randn(s) / s[-1] ** 0.25).to(device).requires_grad_() for s in shapes]
    first, second = torch.randint(7, (2, rows), device=device)
    target = torch.randint(classes, (rows, maximum), device=device)
    target[1::2, 1:] = target[2::5] = ops.NO_TARGET
    return ops.SSMEWeights.from_list(tensors), first, second, target


def get_dropout_mask(seed, rate, stream, rows, width):
    """The kernels' own dropout factors, read by looking up rows of ones."""
    ones, out = (torch.ones(count, width, device=seed.device) for count in (1, rows))
    get_backend(out).kernels.look_up(ones, seed.new_zeros(rows), Dropout(rate, seed, stream), out)
    return out


def create_zero_gradients(weights):
    return ops.SSMEWeights.from_list(list(map(torch.zeros_like, weights.as_list())))


@given(
    form=st.sampled_from(FORMS),
    shape=st.tuples(
        st.integers(1, 50), st.integers(1, 20).map(lambda n: 2 * n), st.integers(1, 40),
        st.integers(2, 220), st.integers(1, 4), st.sampled_from([1, 3, 4]), st.integers(1, 3),
    ),
    rate=st.sampled_from([0.0, 0.3]),
    thread_count=st.integers(1, 3),
)  # fmt: skip
@example(form="gated", shape=(300, 130, 70, 100, 9), rate=0.3, thread_count=2)
@example(form="gated", shape=(90, 30, 70, 20, 2, 3, 2), rate=0.3, thread_count=2)
@example(form="paper", shape=(90, 30, 70, 20, 2, 4, 2), rate=0.3, thread_count=2)
def test_matches_plain_pytorch(backend, threads, form, shape, rate, thread_count):
    threads(thread_count)
    weights, *batch = create_inputs(backend, form, *shape)
    rows, d, k = shape[:3]
    seed = torch.tensor([5], device=backend)
    rules = {"label_smoothing": 0.1, "n3": 0.05 * (form == "gated")}
    actual = ops.ssme_loss(
        weights, *batch, input_dropout=rate, hidden_dropout=rate / 2, seed=seed, **rules
    )
    masks = [
        get_dropout_mask(seed, *spec)
        for spec in [(rate, 0, rows, d), (rate, 1, rows, d), (rate / 2, 2, rows, k)]
    ]
    expected = references.ssme_loss(weights, *batch, masks=masks, **rules)
    assert_near([actual], [expected])
    assert_near(
        *(compute_gradients(2 * loss, weights.as_list()) for loss in (actual, expected)), 1e-4
    )
    assert_near([ops.ssme_query(weights, *batch[:2])], [references.ssme_query(weights, *batch[:2])])


def test_one_table_in_several_roles(backend):
    weights, *batch = create_inputs(backend)
    tied = weights._replace(second=weights.first, decoder=weights.first)
    losses = (loss(tied, *batch, n3=0.1) for loss in (ops.ssme_loss, references.ssme_loss))
    assert_near(*(compute_gradients(loss, [weights.first]) for loss in losses))


def test_dropout_is_unbiased_and_follows_the_seed(backend):
    seed = torch.tensor([1], device=backend)
    factors = get_dropout_mask(seed, 0.25, 0, 300, 300)
    assert factors.unique().tolist() == pytest.approx([0, 4 / 3])
    dropped = (factors == 0).float()
    assert dropped.mean().item() == pytest.approx(0.25, abs=0.01)
    for other in (
        factors.roll(1, 0),
        factors.roll(1, 1),
        get_dropout_mask(seed + 1, 0.25, 0, 300, 300),
    ):
        assert (dropped * (other == 0)).mean().item() == pytest.approx(0.25**2, abs=0.005)


def test_masks_are_the_same_on_every_back_end(backend):
    kept = get_dropout_mask(torch.tensor([2**40 + 3], device=backend), 0.5, 2, 2, 12) > 0
    assert ["".join(str(int(bit)) for bit in row) for row in kept] == [
        "111101110111",
        "110101000100",
    ]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("fast", [False, True])
def test_step_op_adds_the_pure_gradients(backend, form, fast):
    weights, *batch = create_inputs(backend, form, rows=60, d=20, k=30, classes=150)
    seed, rules = torch.tensor([3], device=backend), ops.Regularisation(0.1, 0.2, 0.1)
    pure = ops.ssme_loss(weights, *batch, seed=seed, **rules._asdict())
    sums = create_zero_gradients(weights)
    for _ in range(2):
        loss = ops.ssme_backward_(weights, sums, *batch, seed, rules, scale=0.5, fast=fast)
    assert_near([2 * loss], [pure], 1e-2 if fast else 2e-5)
    for actual, expected in zip(sums.as_list(), compute_gradients(pure, weights), strict=True):
        # Rounding flips an occasional ReLU, so fast gradients are compared as a whole.
        assert (actual - expected).norm() <= (0.1 if fast else 1e-5) * expected.norm()


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_sampled_gradients_have_no_bias(backend, smoothing):
    weights, *batch = create_inputs(backend, rows=20, classes=250)
    rules = ops.Regularisation(label_smoothing=smoothing)
    exact = ops.ssme_loss(weights, *batch, **rules._asdict())
    expected = torch.cat([gradient.view(-1) for gradient in compute_gradients(exact, weights)])
    sums, errors = create_zero_gradients(weights), {}
    for draws in range(1, 257):
        seed = torch.tensor([draws], device=backend)
        loss = ops.ssme_backward_(weights, sums, *batch, seed, rules, samples=2)
        mean = torch.cat([total.view(-1) for total in sums.as_list()]) / draws
        errors[draws] = ((mean - expected).norm() / expected.norm()).item()
        if errors[1] < 1e-5:
            break  # the GPU back end does not sample
    assert_near([loss], [exact])
    # Noise falls as the root of the number of draws, 16 times here. Bias would not fall.
    assert errors[draws] < max(1e-5, errors[1] / 10)


@pytest.mark.parametrize("d", [3, 64, 203])
def test_sampled_gradients_of_fast_products_are_near_the_exact_ones(backend, d):
    weights, *batch = create_inputs(backend, "projected", rows=37, d=d, classes=301)
    with torch.no_grad():
        weights.decoder.div_(d)
    exact, sums = ops.ssme_loss(weights, *batch), create_zero_gradients(weights)

    def step():
        seed, rules = torch.tensor([1], device=backend), ops.Regularisation()
        return ops.ssme_backward_(weights, sums, *batch, seed, rules, samples=1e6, fast=True)

    assert_near([step(), *sums.as_list()], [exact, *compute_gradients(exact, weights)], 0.03)
    with torch.no_grad():
        weights.decoder[5, 1] = torch.nan
    assert step().isnan()


@pytest.mark.parametrize("bad", BAD_IDS)
@pytest.mark.parametrize("position", range(3))
def test_bad_ids(backend, bad, position):
    weights, *batch = create_inputs(backend)
    batch[position][4] = bad
    with pytest.raises(IndexError, match=rf"{bad} .* \[0, 7\)"):
        ops.ssme_loss(weights, *batch, n3=0.1)


def test_step_op_reports_a_bad_id_by_the_next_check(backend):
    weights, first, second, target = create_inputs(backend)
    with pytest.raises(IndexError, match="index 9"):
        seed, rules = first[:1].clone(), ops.Regularisation()
        ops.ssme_backward_(
            weights, create_zero_gradients(weights), first.fill_(9), second, target, seed, rules
        )
        get_backend(first).check_faults()


@pytest.mark.parametrize("bad", BAD_IDS)
def test_step_op_reports_a_bad_candidate_set(backend, bad):
    weights, first, second, target = create_inputs(backend)
    sets, members = first.clone(), torch.ones(7, 7, dtype=torch.bool, device=backend)
    sets[4] = bad
    with pytest.raises(IndexError, match=rf"{bad} .* \[0, 7\)"):
        ops.ssme_backward_(
            weights, create_zero_gradients(weights), first, second, target, first[:1],
            ops.Regularisation(), sets=sets, members=members,
        )  # fmt: skip
        get_backend(first).check_faults()


def test_bad_arguments(device):
    weights, *batch = create_inputs(device)
    for changed, options, message in [
        (weights._replace(recurrent=weights.input), {}, "recurrent must have shape"),
        (weights._replace(projection=None), {}, "gate needs a projection"),
        (weights._replace(gate=None), {"n3": 1.0}, "n3 needs a gate"),
        (weights, {"hidden_dropout": 1.0}, "dropout"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.ssme_loss(changed, *batch, **options)
