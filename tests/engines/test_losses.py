import numpy as np
import pytest
from engine_helpers import ENGINES

from insightface_cb.specs import LOSSES, Training

pytestmark = pytest.mark.parametrize("engine", ENGINES)


QUALITY = np.array([-1, 0.5, 1, -0.7])  # AdaFace's q, through which no gradient flows


def loss_and_gradient(engine, name, embeddings, centres, labels):
    """The summed loss at s = 64 and m = 0.5, and its gradient by the embeddings."""
    if engine == "torch":
        import torch

        from insightface_cb.engines.torch.losses import summed_loss

        inputs = torch.tensor(embeddings, requires_grad=True)
        margin = [0.5, QUALITY[:, None]] if name == "adaface" else [0.5]
        loss = summed_loss(Training(loss=name), inputs, *map(torch.tensor, [centres, labels, *margin]))
        loss.backward()
        return loss.item(), inputs.grad.numpy()
    from insightface_cb.engines.mxnet.framework import mxnet
    from insightface_cb.engines.mxnet.losses import CrossEntropy

    block = CrossEntropy(name, len(centres), 64)
    block.hybridize(static_alloc=True)
    inputs = [mxnet.nd.array(values) for values in (embeddings, centres, labels, np.full(len(labels), 0.5), QUALITY)]
    inputs[0].attach_grad()
    with mxnet.autograd.record():
        losses = block(*inputs[: {"softmax": 3, "adaface": 5}.get(name, 4)])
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
        adaface = np.cos(np.clip(angles - 0.5 * QUALITY, 0, np.pi)) - 0.5 * (1 + QUALITY)
        cosines[own] = {"arcface": arcface, "adaface": adaface, "cosface": np.cos(angles) - 0.5}[name]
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


def test_adafaces_quality_is_the_norm_standardised_by_running_statistics(engine, rng):
    if engine == "torch":
        from torch import tensor as array

        from insightface_cb.engines.torch.losses import image_quality
    else:
        from insightface_cb.engines.mxnet.framework import array_on as array
        from insightface_cb.engines.mxnet.losses import image_quality

    batches = rng.normal(size=(3, 40, 6)) * [[[1]], [[2]], [[3]]]
    batches[2, 0] *= 30
    running = array(np.zeros(3))
    for batch in batches:
        quality = image_quality(array(batch), running)
    norms = np.linalg.norm(batches, axis=2)
    mean, deviation = np.average([norms.mean(1), norms.std(1, ddof=1)], axis=1, weights=[0.99**2, 0.99, 1])
    found = quality.numpy() if engine == "torch" else quality.asnumpy()
    np.testing.assert_allclose(found.ravel(), np.clip(0.333 * (norms[2] - mean) / deviation, -1, 1), atol=1e-3)
    assert found.max() == 1
