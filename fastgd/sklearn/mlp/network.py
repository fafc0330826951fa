"""The network: its parameters, its forward pass and its loss.

`params` holds the first layer's weights for each block of inputs ("dense", "sparse"), the later
layers' "weights", and all the "biases". They apply to scaled features and targets.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import expit

from fastgd import nn
from fastgd.runtime.memory import Array
from fastgd.sklearn.mlp.features import FeatureEncoder

type Params = dict[str, Any]
type Layers = tuple[list[Array], list[Array]]  # As `coefs_` and `intercepts_`.

_BLOCK_NAMES = "dense", "sparse"
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda x: x,
    "logistic": expit,
    "tanh": np.tanh,
    "relu": nn.relu,
}
# The loss of each row, from the last layer's linear outputs z, by `out_activation_`.
ROW_LOSSES: dict[str, Callable[[Any, Any], Any]] = {
    "identity": lambda z, y: 0.5 * np.mean((z - y) ** 2, axis=1),
    # Half the Poisson deviance. `y + (y == 0)` avoids log(0).
    "exp": lambda z, y: np.mean(np.exp(z) - y + y * (np.log(y + (y == 0)) - z), axis=1),
    "logistic": lambda z, y: np.sum(nn.compute_binary_losses(z, y), axis=1),
    "softmax": nn.compute_label_losses,
}


def initialize_layers(
    is_random: Array, layer_sizes: Sequence[int], rng: np.random.Generator
) -> Layers:
    """Draw Glorot's uniform weights. Features that are not `is_random` get zeros.

    A constant or rare feature then adds no noise. Hidden biases are positive, so that no rectifier
    starts dead even if all the first weights are zero.
    """
    weights, biases = [], []
    for fan_in, fan_out in pairwise([is_random.size, *layer_sizes]):
        bound = np.sqrt(6 / (fan_in + fan_out))
        weights.append(rng.uniform(-bound, bound, (fan_in, fan_out)))
        biases.append(rng.uniform(0, bound, fan_out))
    weights[0][~is_random], biases[-1][:] = 0.0, 0.0
    return weights, biases


def pack_layers(layers: Layers, encoder: FeatureEncoder, dtype: type[np.floating]) -> Params:
    """Split the first layer's weights by block, and pad them as the blocks are."""
    (first, *weights), biases = layers
    params: Params = {}
    for name, mask in encoder.block_masks.items():
        params[name] = np.zeros((encoder.block_widths[name], first.shape[1]), dtype)
        params[name][: mask.sum()] = first[mask]
    if weights:  # `train` rejects an empty list.
        params["weights"] = [array.astype(dtype) for array in weights]
    return params | {"biases": [array.astype(dtype) for array in biases]}


def unpack_layers(params: Params, encoder: FeatureEncoder) -> Layers:
    first = np.empty((encoder.is_dense.size, params["biases"][0].size))
    for name, mask in encoder.block_masks.items():
        first[mask] = params[name][: mask.sum()]
    weights, biases = (
        [x.astype(float) for x in params.get(key, ())] for key in ("weights", "biases")
    )
    return [first, *weights], biases


def compose_scaling(
    layers: Layers, inputs: tuple[Array, Array], outputs: tuple[Array, Array]
) -> Layers:
    """Return the layers of `offset + scale * network((x - offset) / scale)`.

    `inputs` and `outputs` are the two pairs `(offset, scale)`.
    """
    weights, biases = list(layers[0]), list(layers[1])
    weights[0] = weights[0] / inputs[1][:, None]
    biases[0] = biases[0] - inputs[0] @ weights[0]
    weights[-1], biases[-1] = weights[-1] * outputs[1], biases[-1] * outputs[1] + outputs[0]
    return weights, biases


def invert_scaling(offset: Array, scale: Array) -> tuple[Array, Array]:
    return -offset / scale, 1 / scale


def apply_layers(
    product: Any,
    weights: Sequence[Any],
    biases: Sequence[Any],
    apply_activation: Callable[[Any], Any],
) -> Any:
    """Return the linear outputs, given the `product` of the features and the first weights."""
    outputs = product + biases[0]
    for weight, bias in zip(weights, biases[1:], strict=True):
        outputs = apply_activation(outputs) @ weight + bias
    return outputs


def compute_outputs(
    params: Params, blocks: Sequence[Any], apply_activation: Callable[[Any], Any]
) -> Any:
    weights = [params[name] for name in _BLOCK_NAMES if name in params]
    first, *others = (block @ weight for block, weight in zip(blocks, weights, strict=True))
    return apply_layers(
        sum(others, first), params.get("weights", ()), params["biases"], apply_activation
    )


def compute_loss(
    params: Params,
    y: Any,
    sample_weight: Any,
    *blocks: Any,
    activation: Callable[[Any], Any],
    out_activation: str,
    l2: float,
) -> Any:
    """Return the penalised mean loss of a batch. `sample_weight` has a mean of 1 over all rows."""
    outputs = compute_outputs(params, blocks, activation)
    loss = np.mean(sample_weight * ROW_LOSSES[out_activation](outputs, y))
    # A penalty on the sparse block would make each step update all its weights.
    for weight in [*params.get("weights", ()), params.get("dense")]:
        if weight is not None:
            loss = loss + 0.5 * l2 * np.sum(weight**2)
    return loss


def compute_dropout_loss(
    params: Params,
    *batch: Any,
    activation: Callable[[Any], Any],
    dropout: float,
    rng: np.random.Generator,
    training: bool,
    **options: Any,
) -> Any:
    """`compute_loss` with dropout. It is separate because `training` makes `train` trace twice."""

    def apply_activation(x: Any) -> Any:
        return nn.dropout(activation(x), dropout, rng, training=training)

    return compute_loss(params, *batch, activation=apply_activation, **options)
