"""The networks of `bench_train` in eager PyTorch, with its fused kernels and optimisers."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

from scripts.benchmarks.peer_process import Runner
from scripts.benchmarks.train_workloads import HEAD_COUNT

OPTIMISERS = {
    "adam": torch.optim.Adam,
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "plain": torch.optim.SGD,
}
MAX_THREAD_COUNT = torch.get_num_threads()


def make_parameter(array):
    return nn.Parameter(torch.tensor(array).contiguous())


def make_linear(weights, bias=None):
    layer = nn.Linear(*weights.shape, bias=False, device="meta")
    layer.weight = make_parameter(weights.T)
    layer.bias = None if bias is None else make_parameter(bias)
    return layer


def make_layer_norm(gain, bias):
    layer = nn.LayerNorm(len(gain))
    layer.weight, layer.bias = make_parameter(gain), make_parameter(bias)
    return layer


def make_mlp(layers):
    modules = [module for layer in layers for module in (make_linear(*layer), nn.ReLU(True))]
    return nn.Sequential(*modules[:-1])


class ConvolutionalNetwork(nn.Module):
    def __init__(self, params, memory_format):
        super().__init__()
        kernels, biases = zip(*params["convolutions"], strict=True)
        self.kernels = nn.ParameterList(make_parameter(k.transpose(3, 2, 0, 1)) for k in kernels)
        self.biases = nn.ParameterList(map(make_parameter, biases))
        self.dense = make_mlp(params["dense"])
        self.memory_format = memory_format
        self.to(memory_format=memory_format)

    def forward(self, x):
        x = x.permute(0, 3, 1, 2).clone(memory_format=self.memory_format)
        for kernel, bias in zip(self.kernels, self.biases, strict=True):
            x = functional.max_pool2d(functional.conv2d(x, kernel, bias), 2).relu()
        return self.dense(x.permute(0, 2, 3, 1).flatten(1))


class RecurrentNetwork(nn.Module):
    def __init__(self, params, layer_class):
        super().__init__()
        self.layer = layer_class(len(params["W_input"]), len(params["W_hidden"]), batch_first=True)
        self.layer.weight_ih_l0 = make_parameter(params["W_input"].T)
        self.layer.weight_hh_l0 = make_parameter(params["W_hidden"].T)
        self.layer.bias_ih_l0 = make_parameter(params["b_input"])
        if "b_hidden" in params:
            self.layer.bias_hh_l0 = make_parameter(params["b_hidden"])
        else:
            self.layer.bias_hh_l0.requires_grad_(False).zero_()
        self.output = make_linear(params["W_output"], params["b_output"])

    def forward(self, x):
        _, state = self.layer(x)
        return self.output((state[0] if isinstance(state, tuple) else state)[0])


class Transformer(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.embedding = make_linear(params["W_embedding"])
        self.position = make_parameter(params["position"])
        self.attention_norm = make_layer_norm(*params["attention_norm"])
        self.head_projections = nn.ModuleList(
            make_linear(params[name]) for name in ("W_query", "W_key", "W_value")
        )
        self.projection = make_linear(params["W_projection"])
        self.mlp = nn.Sequential(
            make_layer_norm(*params["mlp_norm"]),
            make_linear(params["W_up"], params["b_up"]),
            nn.GELU("tanh"),
            make_linear(params["W_down"], params["b_down"]),
        )
        self.output = make_linear(params["W_output"], params["b_output"])

    def forward(self, x):
        x = self.embedding(x) + self.position
        normalized = self.attention_norm(x)
        heads = [
            project(normalized).unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2)
            for project in self.head_projections
        ]
        attended = functional.scaled_dot_product_attention(*heads)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return self.output((x + self.mlp(x)).mean(dim=1))


VARIANTS = {
    "mlp": {"linear": make_mlp},
    "cnn": {
        "channels_last": partial(ConvolutionalNetwork, memory_format=torch.channels_last),
        "contiguous": partial(ConvolutionalNetwork, memory_format=torch.contiguous_format),
    },
    "gru": {"nn.GRU": partial(RecurrentNetwork, layer_class=nn.GRU)},
    "lstm": {"nn.LSTM": partial(RecurrentNetwork, layer_class=nn.LSTM)},
    "transformer": {"scaled_dot_product_attention": Transformer},
}


def compute_loss(model, x, y):
    output = model(x)
    if output.shape[1] == 1:
        return functional.mse_loss(output[:, 0], y) / 2
    return functional.cross_entropy(output, y)


def build_runner(workload, orders, make_model, thread_count):
    X, y = map(torch.tensor, workload.data)
    orders = [torch.tensor(order, dtype=torch.int64) for order in orders]

    def train_model(orders):
        torch.set_num_threads(thread_count)
        model = make_model(workload.params)
        optimiser = OPTIMISERS[workload.rule](
            model.parameters(), lr=workload.learning_rate, fused=True
        )
        for order in orders:
            for row_indices in order:
                optimiser.zero_grad()
                batch = X.index_select(0, row_indices), y.index_select(0, row_indices)
                compute_loss(model, *batch).backward()
                optimiser.step()
        return model

    train_model([orders[0][:3]])  # Warm up oneDNN's primitive cache.
    return Runner(
        lambda epochs: train_model(orders[:epochs]),
        torch.no_grad()(lambda model: compute_loss(model, X, y).item()),
    )


class TextClassifier(nn.Module):
    def __init__(self, params):
        super().__init__()
        (table, bias), output_layer = params
        self.bag = nn.EmbeddingBag.from_pretrained(
            torch.tensor(table), freeze=False, mode="sum", sparse=True, include_last_offset=True
        )
        self.bias, self.output = make_parameter(bias), make_linear(*output_layer)

    def forward(self, x):
        return self.output((self.bag(*x) + self.bias).relu())


def build_sparse_runner(workload, orders, thread_count):
    """The batches are sliced beforehand, outside the timed call."""
    X, y = workload.data

    def take_batch(rows):
        batch = X[rows]
        buffers = batch.indices, batch.indptr, batch.data
        return tuple(map(torch.tensor, buffers)), torch.tensor(y[rows])

    epochs = [[*map(take_batch, order)] for order in orders]

    def train_model(epoch_count):
        torch.set_num_threads(thread_count)
        model, rate = TextClassifier(workload.params), workload.learning_rate
        optimisers = (
            torch.optim.SparseAdam(model.bag.parameters(), lr=rate),
            torch.optim.Adam([model.bias, *model.output.parameters()], lr=rate, fused=True),
        )
        for batches in epochs[:epoch_count]:
            for batch in batches:
                model.zero_grad()
                compute_loss(model, *batch).backward()
                for optimiser in optimisers:
                    optimiser.step()
        return model

    return Runner(
        train_model,
        torch.no_grad()(lambda model: compute_loss(model, *take_batch(slice(None))).item()),
    )


def build_runners(workload, orders):
    torch.set_flush_denormal(True)
    if workload.architecture == "sparse":
        return {
            f"EmbeddingBag, threads={count}": build_sparse_runner(workload, orders, count)
            for count in sorted({1, MAX_THREAD_COUNT})
        }
    return {
        f"{name}, threads={thread_count}": build_runner(workload, orders, make_model, thread_count)
        for name, make_model in VARIANTS[workload.architecture].items()
        for thread_count in sorted({1, MAX_THREAD_COUNT})
    }
