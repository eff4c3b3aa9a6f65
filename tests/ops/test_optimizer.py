import pytest
import torch

from kgfast.ops import optimizer_step_
from kgfast.ops.optimizer import OPTIMIZER_STATE_COUNTS

TORCH_OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_matches_torch_optim(backend, name, decay):
    actual = torch.randn(70, 501, device=backend)
    expected = actual.clone().requires_grad_()
    optimizer = TORCH_OPTIMIZERS[name]([expected], lr=0.05, weight_decay=decay)
    state = [torch.zeros_like(actual) for _ in range(OPTIMIZER_STATE_COUNTS[name])]
    for step in range(1, 5):
        gradient = torch.randn_like(actual)
        gradient[10 * step : 10 * step + 20] = 0
        expected.grad = gradient.clone()
        optimizer.step()
        rate, count = actual.new_tensor([0.05]), torch.tensor([step], device=backend)
        optimizer_step_(name, actual, gradient, state, rate, count, decay)
        assert not gradient.any()
    torch.testing.assert_close(actual, expected.detach(), rtol=1e-4, atol=1e-4)


def test_refuses_what_it_cannot_change_in_place(device):
    weight = torch.zeros(4, 3, device=device).T
    with pytest.raises(TypeError, match="contiguous"):
        optimizer_step_("sgd", weight, weight.clone(), [], weight[0, :1], weight[0, :1].long())
