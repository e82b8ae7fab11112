"""Densities outside JAX: the overhead of one call with a gradient."""

import timeit

import numpy as np
import torch

import srmc
from srmc.targets import Target

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1000, 25))
Y = (X @ RNG.normal(0, 0.5, 25) + RNG.logistic(size=1000) > 0).astype(float)


def print_call_costs() -> None:
    x = torch.from_numpy(X)
    y = torch.from_numpy(Y)

    def logistic_log_density(b):
        logits = x @ b
        return y @ logits - torch.nn.functional.softplus(logits).sum() - b @ b / 200

    def build_gradient_function(function):
        def compute_gradient(point):
            point = torch.from_numpy(point).requires_grad_()
            return torch.autograd.grad(function(point), point)

        return compute_gradient

    def normal_log_density(b):
        return -0.5 * b @ b

    def normal_value_and_gradient(b):
        return normal_log_density(b), -b

    points = RNG.normal(0, 0.1, (2048, 25))
    print("| Density | Direct call, µs | In srmc, µs |")
    for name, adapted, direct_call in [
        (
            "NumPy normal, with gradient",
            srmc.from_callable(normal_value_and_gradient, gradient=True),
            normal_value_and_gradient,
        ),
        ("PyTorch normal", srmc.from_torch(normal_log_density), build_gradient_function(normal_log_density)),
        (
            "PyTorch logistic regression",
            srmc.from_torch(logistic_log_density),
            build_gradient_function(logistic_log_density),
        ),
    ]:
        target = Target.from_model(srmc.Model(adapted, points[0]))
        calls = (
            lambda direct_call=direct_call: [*map(direct_call, points)],
            lambda target=target: target.evaluate(points),
        )
        microseconds = [1e6 * min(timeit.repeat(call, number=1, repeat=4)) / len(points) for call in calls]
        print(f"| {name} | {microseconds[0]:.0f} | {microseconds[1]:.0f} |", flush=True)


if __name__ == "__main__":
    print_call_costs()
