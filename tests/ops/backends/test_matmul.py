import torch
from hypothesis import example, given
from hypothesis import strategies as st

from kgfast.ops.core.registry import get_backend


@given(shape=st.tuples(*[st.integers(0, 110)] * 3), flags=st.tuples(*[st.booleans()] * 4))
@example(shape=(200, 1100, 300), flags=(True, False, True, True))
@example(shape=(37, 513, 700), flags=(False, True, False, False))
def test_product_stays_inside_its_output(backend, shape, flags):
    (m, k, n), (transpose_left, transpose_right, accumulate, fast) = shape, flags
    with torch.device(backend):
        left = torch.randn(k, m).T if transpose_left else torch.randn(m, k)
        right = torch.randn(n, k).T if transpose_right else torch.randn(k, n)
        frame = torch.randn(m + 2, n + 2)
    expected = frame.double()
    expected[1:-1, 1:-1] = left.double() @ right.double() + accumulate * frame[1:-1, 1:-1]
    get_backend(frame).matmul(left, right, frame[1:-1, 1:-1], accumulate, fast)
    tolerance = (0.03 if fast else 1e-5) * (k + 1) ** 0.5
    torch.testing.assert_close(frame.double(), expected, rtol=0, atol=tolerance)
