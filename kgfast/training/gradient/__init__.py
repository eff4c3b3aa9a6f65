"""Training by gradient descent: the loop, batch samplers, step runners and the optimizer."""
