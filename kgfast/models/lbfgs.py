"""SciPy's L-BFGS, for objectives that may run on torch's threads."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np

# Maps a point to the function's value and gradient there.
Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


@cache
def _get_thread_pools() -> Any:
    """Cached, since discovering the pools takes longer than a small fit."""
    import scipy.optimize  # noqa: F401 (it loads a BLAS of its own)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Returns a context with one BLAS thread, since idle ones would compete with torch's."""
    return _get_thread_pools().limit(limits=1, user_api="blas")


def minimize_lbfgs(objective: Objective, initial: np.ndarray, **options: float) -> np.ndarray:
    """Returns the minimizer of `objective`, starting at `initial`, with SciPy's `options`."""
    from scipy.optimize import minimize

    with limit_blas_threads():
        return minimize(objective, initial, jac=True, method="L-BFGS-B", options=options).x
