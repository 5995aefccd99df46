"""SOAP in float64 NumPy, from algorithms 3 and 4 of the paper, and checks on a state's bases."""

import jax
import numpy as np


class Reference:
    """For one matrix. Bases have eigenvectors in their columns, and only `nu` is kept in them."""

    def __init__(self, axes=(0, 1), b1=0.95, b2=0.95, beta=0.95, eps=1e-8, period=10):
        self.axes, self.rates, self.eps, self.period = axes, (b1, b2, beta), eps, period
        self.count, self.mu, self.nu, self.statistics = 0, 0.0, 0.0, [0.0, 0.0]

    def update(self, grad):
        grad, (b1, b2, beta) = np.asarray(grad, np.result_type(grad.dtype, np.float64)), self.rates
        self.count, update = self.count + 1, np.zeros_like(grad)
        if self.count > 1:
            left, right = self.bases
            self.mu = b1 * self.mu + (1 - b1) * grad
            self.nu = b2 * self.nu + (1 - b2) * abs(left.conj().T @ grad @ right) ** 2
            mu = left.conj().T @ self.mu @ right / (1 - b1**self.count)
            root = np.sqrt(self.nu / (1 - b2**self.count))
            update = left @ (mu / (root + self.eps)) @ right.conj().T
        for axis, x in enumerate([grad, grad.conj().T]):
            self.statistics[axis] = beta * self.statistics[axis] + (1 - beta) * x @ x.conj().T
        if self.count == 1:
            self.bases = [np.eye(n) for n in grad.shape]
            for axis in self.axes:
                self.bases[axis] = np.linalg.eigh(self.statistics[axis])[1][:, ::-1]
        elif self.count % self.period == 0:
            for axis in self.axes:
                self.bases[axis], order = householder(self.statistics[axis], self.bases[axis])
                self.nu = self.nu.take(order, axis)
        return update


def householder(statistic, basis):
    power = statistic @ basis
    order = np.argsort(-(basis.conj() * power).sum(0).real)
    return np.linalg.qr(power[:, order])[0], order


def updates(gradients, **options):
    return list(map(Reference(**options).update, gradients))


def gradients(shape, steps, seed=0):
    """They keep apart the singular values of a matrix, so that its bases are well defined."""
    rng, (rows, columns) = np.random.default_rng(seed), shape[-2:]
    left, right = (np.linalg.qr(rng.normal(size=(*shape[:-2], n, n)))[0] for n in shape[-2:])
    steady = np.eye(rows, columns) * np.geomspace(1, 0.1, columns)
    noise = rng.normal(size=(steps, *shape)) * 0.1 / max(rows, columns)
    return left @ (steady + noise) @ right


def run(tx, gradients):
    """The updates for each of a stack of gradients, and the last state."""
    params = jax.tree.map(lambda x: 0 * x[0], gradients)
    return jax.lax.scan(lambda s, x: tx.update(x, s, params)[::-1], tx.init(params), gradients)[
        ::-1
    ]


OPTIONS = {"eps": 1e-4, "precondition_frequency": 3}


def problem(shapes, steps=6):
    """Parameters, gradients for each step, and the parameters after those at a rate of 1."""
    stacks = {f"w{i}": np.float32(gradients(x, steps, i)) for i, x in enumerate(shapes)}

    def after(stack):
        matrices = stack.reshape(steps, -1, *stack.shape[-2:]).swapaxes(0, 1)
        return np.reshape([-sum(updates(x, eps=1e-4, period=3)) for x in matrices], stack.shape[1:])

    each = [{key: x[i] for key, x in stacks.items()} for i in range(steps)]
    return jax.tree.map(np.zeros_like, each[0]), each, jax.tree.map(after, stacks)


def distance_from_orthonormal(basis):
    basis = np.asarray(basis, np.result_type(basis.dtype, np.float64))
    return abs(basis @ basis.conj().mT - np.eye(basis.shape[-1])).max()
