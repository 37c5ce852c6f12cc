import numpy as np
import pytest
from engine_helpers import ENGINES

from insightface_cb.specs import LOSSES, Training

pytestmark = pytest.mark.parametrize("engine", ENGINES)


def loss_and_gradient(engine, name, embeddings, centres, labels):
    """The summed loss at s = 64 and m = 0.5, and its gradient by the embeddings."""
    if engine == "torch":
        import torch

        from insightface_cb.engines.torch.losses import summed_loss

        inputs = torch.tensor(embeddings, requires_grad=True)
        loss = summed_loss(Training(loss=name), inputs, torch.tensor(centres), torch.tensor(labels), torch.tensor(0.5))
        loss.backward()
        return loss.item(), inputs.grad.numpy()
    from insightface_cb.engines.mxnet.framework import mxnet
    from insightface_cb.engines.mxnet.losses import CrossEntropy

    block = CrossEntropy(name, len(centres), 64)
    block.hybridize(static_alloc=True)
    inputs = [mxnet.nd.array(values) for values in (embeddings, centres, labels, np.full(len(labels), 0.5))]
    inputs[0].attach_grad()
    with mxnet.autograd.record():
        losses = block(*inputs[: 3 if name == "softmax" else 4])
    losses.backward()
    return losses.sum().asscalar(), inputs[0].grad.asnumpy()


def by_the_papers(name, embeddings, centres):
    """Image k belongs to class k."""
    own = np.diag_indices(len(embeddings))
    logits = embeddings @ centres.T
    if name != "softmax":
        cosines = logits / np.outer(np.linalg.norm(embeddings, axis=1), np.linalg.norm(centres, axis=1))
        angles = np.arccos(cosines[own])
        arcface = np.where(angles + 0.5 < np.pi, np.cos(angles + 0.5), np.cos(angles) - 0.5 * np.sin(0.5))
        cosines[own] = {"arcface": arcface, "cosface": np.cos(angles) - 0.5}[name]
        logits = 64 * cosines
    return np.sum(np.log(np.exp(logits).sum(1)) - logits[own])


@pytest.mark.parametrize("name", LOSSES)
def test_the_value_and_the_gradient(engine, name, rng):
    centres, embeddings = rng.normal(size=(5, 6)), rng.normal(size=(4, 6))
    embeddings[3] = -centres[3] + 0.05 * rng.normal(size=6)  # past θ + m = π
    loss, gradient = loss_and_gradient(engine, name, embeddings, centres, np.arange(4))
    assert loss == pytest.approx(by_the_papers(name, embeddings, centres), rel=1e-5)
    nudges = 1e-6 * np.eye(24).reshape(24, 4, 6)
    slopes = [
        by_the_papers(name, embeddings + x, centres) - by_the_papers(name, embeddings - x, centres) for x in nudges
    ]
    np.testing.assert_allclose(gradient.ravel(), np.array(slopes) / 2e-6, atol=1e-3)


def test_arcface_stays_finite_at_the_poles(engine):
    _, gradient = loss_and_gradient(engine, "arcface", np.diag([1.0, -1.0]), np.eye(2), np.arange(2))
    assert np.isfinite(gradient).all()
