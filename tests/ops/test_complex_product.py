import pytest
import torch

from kgfast.ops.internal.complex_product import multiply_complex
from tests.ops.references import assert_near


@pytest.mark.parametrize("conjugate", [False, True])
def test_complex_product(backend, conjugate):
    a, b = (torch.randn(5, 38, device=backend).requires_grad_() for _ in "ab")
    x, y = (torch.complex(*z.chunk(2, 1)) for z in (a, b))
    product, results = x * (y.conj() if conjugate else y), []
    for out in (multiply_complex(a, b, conjugate), torch.cat([product.real, product.imag], 1)):
        gradients = torch.autograd.grad(out.square().sum(), (a, b), create_graph=True)
        results.append(
            [out, *gradients, *torch.autograd.grad(sum(gradients).square().sum(), (a, b))]
        )
    assert_near(*results)
