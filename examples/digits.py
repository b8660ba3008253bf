"""Trains a small convolutional classifier on scikit-learn's 8 x 8 digits."""

import numpy as np
from sklearn.datasets import load_digits

import tensorkiln as tk

EPOCHS, BATCH, HELD_OUT = 20, 32, 360
OPTIMIZER = tk.Adam(3e-3)


def initial_weights(random):
    def layer(shape, inputs, outputs):
        weights = random.normal(0, np.sqrt(2 / inputs), shape)
        return weights.astype(np.float32), np.zeros(outputs, np.float32)

    return {
        "first": layer((16, 1, 3, 3), 9, 16),
        "second": layer((32, 16, 3, 3), 144, 32),
        "head": layer((128, 10), 128, 10),
    }


@tk.jit(free={"images": 0})
def scores(weights, images):
    x = images
    for name in "first", "second":
        x = tk.ops.max_pool(tk.ops.relu(tk.ops.conv(x, *weights[name], padding="same")), 2)
    matrix, bias = weights["head"]
    return x.reshape(-1, len(matrix)) @ matrix + bias


def loss(weights, images, labels):
    likelihoods = tk.ops.log_softmax(scores(weights, images))
    return -tk.ops.take_along_axis(likelihoods, labels[:, None]).mean()


@tk.jit(free={"images": {0: "batch"}, "labels": {0: "batch"}})
def train(weights, state, images, labels):
    """The forward pass, the gradients and Adam's update are one program."""
    value, gradients = tk.value_and_grad(loss)(weights, images, labels)
    return value, *OPTIMIZER.step(weights, gradients, state)


def main():
    random, digits = np.random.default_rng(0), load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target
    held_out, training = np.split(random.permutation(len(labels)), [HELD_OUT])
    weights = initial_weights(random)
    state = OPTIMIZER.init(weights)
    for epoch in range(1, EPOCHS + 1):
        losses = []
        for rows in np.array_split(random.permutation(training), len(training) // BATCH):
            value, weights, state = train(weights, state, images[rows], labels[rows])
            losses.append(value)
        print(f"epoch {epoch}: loss {np.mean(losses):.4f}")
    guesses = scores(weights, images[held_out]).argmax(1)
    print(f"accuracy on {HELD_OUT} held-out digits: {np.mean(guesses == labels[held_out]):.1%}")


if __name__ == "__main__":
    main()
