"""The benchmark's TDAPNet, against its equations in plain NumPy."""

import numpy as np
from numpy.testing import assert_allclose

from benchmarks import tdapnet


def plain_attention(features, kernels):
    response = np.array([[max(mu @ x for mu in kernels) for x in row] for row in features])
    low, high = np.percentile(response, (20, 80))
    return np.clip(response, low, high) / high


def halved(maps, times=1):
    *batch, height, width, depth = np.shape(maps)
    n = 2**times
    return np.reshape(maps, (*batch, height // n, n, width // n, n, depth)).mean(axis=(-4, -2))


def test_logits_and_the_prototype_loss_follow_the_equations():
    rng = np.random.default_rng(0)
    early, mixing = rng.random((3, 32, 32, 5), "float32"), rng.random((5, 6), "float32")
    kernels = rng.standard_normal((7, 5), "float32")
    prototypes = rng.random((2, 4, 2, 2, 6), "float32")

    def later_layers(maps):
        return halved(maps, 3) ** 2, halved(maps, 4) @ mixing

    expected = np.zeros((3, 2))
    for row, maps in enumerate(early):
        first = plain_attention(later_layers(maps)[0], kernels)
        x, g = later_layers(maps * np.kron(first, np.ones((8, 8)))[..., None])
        a5, g = halved(plain_attention(x, kernels)[..., None]), g / np.linalg.norm(g)
        for y, own in enumerate(prototypes):
            expected[row, y] = min(np.sum((a5 * (g - w / np.linalg.norm(w))) ** 2) for w in own)

    head = tdapnet.PrototypeHead(prototypes)
    logits = head(tdapnet.look_twice(early, later_layers(early)[0], later_layers, kernels))
    assert_allclose(logits, -20 * expected, atol=1e-4)
    assert_allclose(sum(head.losses), expected.min(axis=1).mean() / 2, atol=1e-5)


def test_attention_lets_prototypes_match_in_part():
    rng, labels = np.random.default_rng(0), np.arange(24) % 2
    maps = rng.normal(0, 0.02, (24, 2, 2, 2)).astype("float32") + np.eye(2)[labels, None, None] / 2
    weights = np.ones((24, 2, 2, 1), "float32")
    head = tdapnet.fit_prototype_head(maps, weights, labels)
    hidden = np.float32(maps[..., ::-1])  # Three of four cells show the other class.
    hidden[:, 0, 0] = maps[:, 0, 0]
    assert (np.argmax(head((hidden, weights)), axis=1) != labels).all()
    weights[:, 1], weights[:, 0, 1] = 0.1, 0.1
    assert (np.argmax(head((hidden, weights)), axis=1) == labels).all()
