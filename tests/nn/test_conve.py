import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgfast.nn.conve import FewChannelNorm, create_conve_layers, run_conve_encoder
from kgfast.ops.backends.cpu import get_available_isa_levels
from tests.ops.references import assert_near


@pytest.fixture(params=get_available_isa_levels())
def level(request, monkeypatch):
    monkeypatch.setenv("KGFAST_ISA", request.param)


def create_layers(image_shape, channels, dim, dropouts=(0, 0, 0)):
    layers = create_conve_layers(image_shape, channels, dim, dropouts)
    with torch.no_grad():
        for name, tensor in layers.state_dict().items():
            if tensor.dim() == 1:
                tensor.uniform_(0.5, 1.5) if "var" in name else tensor.normal_(0.5, 0.5)
                # Near a scale of zero, the next batch norm is ill-conditioned in float32.
                tensor += 0.2 * tensor.sign()
    return layers


def compute_results(encode, layers, images, upstream):
    out = encode(images)
    gradients = torch.autograd.grad(out, [images, *layers.parameters()], upstream)
    # As one vector, since a bias before a batch norm has only rounding for its gradient.
    return [out, gradients[0], torch.cat([x.flatten() for x in gradients[1:]]), *layers.buffers()]


@given(
    rows=st.integers(8, 150),
    image_shape=st.tuples(st.integers(3, 21), st.integers(3, 37)),
    channels=st.integers(1, 5),
    dim=st.integers(1, 40),
    training=st.booleans(),
)
def test_agrees_with_the_torch_layers(level, rows, image_shape, channels, dim, training):
    torch.manual_seed(rows)
    ours = create_layers(image_shape, channels, dim).train(training)
    theirs = copy.deepcopy(ours).double()
    images, upstream = torch.randn(rows, 1, *image_shape).requires_grad_(), torch.randn(rows, dim)
    actual = compute_results(lambda x: run_conve_encoder(ours, x, False), ours, images, upstream)
    expected = compute_results(theirs, theirs, images.double(), upstream.double())
    assert_near([x.float() for x in actual], [x.float() for x in expected], 1e-3)


@pytest.mark.parametrize("dropouts", [(0.4, 0, 0), (0, 0.4, 0), (0, 0, 0.4)])
def test_dropout_has_torchs_noise_and_its_own_gradient(level, dropouts):
    layers = create_layers((6, 5), 4, 8, dropouts)
    for norm in (layers[0], layers[3], layers[9]):
        norm.eval()
    images = torch.randn(1, 1, 6, 5).repeat(20_000, 1, 1, 1)
    ours, theirs = run_conve_encoder(layers, images, False), layers(images)
    assert_near([ours.mean(0), ours.std(0)], [theirs.mean(0), theirs.std(0)], 0.05)

    def compute_sum(x):
        torch.manual_seed(1)
        return run_conve_encoder(layers, x, False).sum()

    x, step = torch.randn(64, 1, 6, 5).requires_grad_(), torch.randn(64, 1, 6, 5) * 1e-3
    compute_sum(x).backward()
    change = (compute_sum(x + step) - compute_sum(x - step)).item() / 2
    assert (x.grad * step).sum().item() == pytest.approx(change, rel=0.05, abs=2e-4)


def test_few_channel_norm_is_torchs(device):
    ours, theirs = create_layers((3, 3), 5, 1)[3].to(device), torch.nn.BatchNorm2d(5).to(device)
    assert isinstance(ours, FewChannelNorm)
    theirs.load_state_dict(ours.state_dict())
    x, upstream = torch.randn(2, 9, 5, 4, 3, device=device) + 1
    assert_near(
        *(compute_results(norm, norm, x.requires_grad_(), upstream) for norm in (ours, theirs))
    )


def test_odd_inputs(level):
    layers = create_layers((4, 5), 2, 3).eval()
    assert run_conve_encoder(layers, torch.empty(0, 1, 4, 5), False).shape == (0, 3)
    assert run_conve_encoder(layers, torch.full((2, 1, 4, 5), torch.nan), False).isnan().all()
    transposed = torch.randn(3, 1, 5, 4).transpose(2, 3)
    assert_near([run_conve_encoder(layers, transposed, False)], [layers(transposed)])
    for shape, message in (
        ((2, 1, 5, 5), "linear must have shape"),
        ((2, 1, 2, 10), "at least 3 by 3"),
        ((2, 20), "images must have shape"),
    ):
        with pytest.raises(ValueError, match=message):
            run_conve_encoder(layers, torch.randn(shape), False)
