"""A seeded generator of NumPy programs, as source text that also runs under JAX."""

import random

import numpy as np

# A field is drawn once for each statement: a and b are arrays, and the others refer to a.
_EXPRESSIONS = [
    *(f"np.{name}({{a}})" for name in ("tanh", "sin", "cos", "square", "arctan", "flip")),
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * {b}", "{a} / (2 + np.cos({b}))"),
    *("np.exp(-{a} ** 2)", "np.log1p({a} * {a})", "np.sqrt(1 + {a} ** 2)", "{a} ** 3 / 9"),
    *("np.maximum({a}, 0.137)", "np.abs({a} - 0.137)", "np.clip({a}, -0.537, 0.637)"),
    *("np.where({a} > 0.137, {a}, np.sin({b}))", "np.logaddexp({a}, {b})", "{a} + {a} + {a} + {a}"),
    *("{a}[{key}]", "{a}[{key}]", "{a}[{key}] * {b}", "{a}.T", "{a}.transpose({order})"),
    *("{a}.reshape({shape})", "{a}.T.reshape({shape})", "np.broadcast_to({a}, (2, *{a}.shape))"),
    *(
        "np.roll({a}, 1, {axis})",
        "np.repeat({a}, 2, {axis})",
        "np.pad({a}, 1)",
        "np.tril(np.atleast_2d({a}))",
    ),
    *("np.diagonal({a})", "np.diff({a}, axis={axis})", "np.cumsum({a}, {axis})"),
    *(f"{{a}}.{name}({{axis}})" for name in ("sum", "mean", "max", "min", "var", "prod")),
    *("{a} - {a}.max({axis}, keepdims=True)", "np.sort({a}, {axis})"),
    *("np.concatenate([{a}, {b}, {a}], {axis})", "np.stack([{a}, np.sin({a})], {axis})"),
    *("{a} @ {b}", "{a} @ {b}", "{a} @ {b}.T", "{a} @ np.swapaxes({a}, -1, -2)"),
    *("np.einsum('...ij,...kj->...ki', {a}, {b})", "np.tensordot({a}, {a}, ({axis}, {axis}))"),
    *("np.einsum('i...,i...->...', {a}, {b})", "np.outer({a}, {b})"),
    *("{a}[labels % {a}.shape[0]]", "{a}[..., -1 - labels % {a}.shape[-1]]"),
    *("{a}[labels % {a}.shape[0], labels // 2 % {a}.shape[1]]", "{a}[1:][labels % 2]"),
    *("{a}[..., None] * (labels.astype('u1') * 90 >> 6)", "{a}[..., None] * (labels == 3)"),
    *("{a} * ({a} > 0.137).sum({axis}, keepdims=True)", "{a} * (1.37 * {a} + 0.137).astype('i2')"),
    *("assign({a}, np.s_[{key}], np.sin({a}[{key}]))", "assign({a}, np.s_[{key}], {b})"),
    *("assign({a}, np.s_[{key}], 0.5)", "add_at({a}, labels % {a}.shape[0], np.cos({a}[0]))"),
    *(
        "iterate(lambda h: np.tanh(h * {a} + {b}), {a})",
        "iterate(lambda h: np.sin(h @ {b}) / 9, {a})",
    ),
    *("sum(np.sin(row) * k for k, row in enumerate({a}[:4]))", "np.stack([r.sum() for r in {a}])"),
]
_MAX_SIZE, _MAX_MAGNITUDE = 300, 30
VARIABLE_COUNT = 60


def iterate(function, state):
    for _ in range(3):
        state = function(state)
    return state


def assign(array, key, values):
    array = array.copy()
    array[key] = values
    return array


def add_at(array, index, values):
    array = array.copy()
    np.add.at(array, index, values)
    return array


NUMPY_NAMES = {"np": np, "iterate": iterate, "assign": assign, "add_at": add_at}


def _draw_fields(rng, arrays):
    a, b = rng.choice([*arrays][-rng.choice([1, 2, 100]) :]), rng.choice([*arrays])
    shape = arrays[a].shape
    keys = [":", ":", "::-1", "1:", "::2", ":-1", "0", "-1", "None", "np.array([1, 0])"]
    return {
        "a": a,
        "b": b,
        "axis": rng.randrange(-len(shape), len(shape)),
        "order": rng.sample(range(len(shape)), len(shape)),
        "shape": rng.choice([(-1,), (2, -1), (-1, 3), (2, -1, 2), shape[::-1]]),
        "key": ", ".join(rng.choices(keys, k=rng.randint(1, len(shape)))),
    }


def generate_program(seed):
    """Return the source of a scalar `compute_loss(x, labels)`, and its two arguments."""
    rng, data_rng = random.Random(seed), np.random.default_rng(seed)
    x, labels = data_rng.normal(size=VARIABLE_COUNT), data_rng.integers(7, size=4)
    namespace, arrays, lines = NUMPY_NAMES | {"x": x, "labels": labels}, {}, []

    def add_statement(expression):
        try:
            value = eval(expression, namespace)
        except ValueError, IndexError, TypeError:  # The shapes do not fit the expression.
            return False
        if not (np.ndim(value) and 0 < value.size <= _MAX_SIZE):
            return False
        if np.abs(value).max() > _MAX_MAGNITUDE:
            return False
        name = f"v{len(arrays)}"
        namespace[name] = arrays[name] = value
        lines.append(f"{name} = {expression}")
        return True

    for expression in "x[:4]", "x[4:20].reshape(4, 4)", "x[20:32].reshape(3, 4)":
        add_statement(expression)
    add_statement("x[36:].reshape(2, 3, 4)")
    statement_count = len(lines) + rng.randint(2, 10)
    while len(lines) < statement_count:
        template = rng.choice(_EXPRESSIONS)
        any(add_statement(template.format_map(_draw_fields(rng, arrays))) for _ in range(5))
    terms = [
        f"np.sum(np.sin({name}.ravel() + np.arange({name}.size)))"
        for name in [*arrays][4:]
        if not any(name in line.partition("=")[2] for line in lines)
    ]
    lines.append(f"return {' + '.join(terms)} + labels.sum()")
    return "\n    ".join(["def compute_loss(x, labels):", *lines]), x, labels


def define_loss(source, names):
    """Return the function of `source`, with the global `names`."""
    exec(source, namespace := dict(names))
    return namespace["compute_loss"]


def generate_stencil(seed):
    """Return the source of a scalar `compute_loss(x)` on shifted slices of a short x, and an x."""
    rng = random.Random(seed)
    size, lines = rng.randint(2, 20), ["y = np.sin(x)" if rng.random() < 0.3 else "y = x"]

    def draw_slice(length):
        step = rng.choice([1, 1, 1, 2]) if 2 * length <= size else 1
        start = rng.randint(0, size - step * length)
        reversal = rng.choice(["", "", "", "[::-1]"])
        return f"{rng.choice('xy')}[{start}:{start + step * length}:{step}]{reversal}"

    terms = [f"x[{rng.randrange(size)}] ** 2"]
    for _ in range(rng.randint(1, 3)):
        length = rng.choice([size - 1, rng.randint(1, size)])
        terms.append("np.sum(({} - {} * {}) ** 2)".format(*map(draw_slice, [length] * 3)))
    lines.append(f"return {' + '.join(terms)}")
    return "\n    ".join(["def compute_loss(x):", *lines]), np.cos(np.arange(size) + seed)
