"""The user's functions, classes and containers are traced through proxies, and not modified."""

import abc
import functools
import math
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, replace
from enum import Enum
from types import ModuleType, SimpleNamespace
from typing import ClassVar, NamedTuple

import numpy as np
import pytest
from scipy.special import logsumexp

import fastgd
from tests.compiler.test_tracing import assert_trace_matches

POINT = np.array([0.3, 0.7, 1.1])


def compute_exp(x):
    """This needs rebinding, because `math.exp` does not dispatch on its argument."""
    return math.exp(x)


class Layer(abc.ABC):
    offset = 1.0

    def __init__(self, scale):
        self.scale = math.sqrt(scale)

    @abc.abstractmethod
    def __call__(self, x):
        return math.sin(x * self.scale)

    @classmethod
    def from_log(cls, x):
        return cls(math.exp(x) + cls.offset)

    @staticmethod
    def apply_cosine(x):
        return math.cos(x)

    @property
    def log_scale(self):
        return math.log(self.scale)

    @functools.cached_property
    def exp_scale(self):
        return math.exp(self.scale)


class Dense(Layer):
    def __call__(self, x):
        return super().__call__(x) + self.log_scale + self.apply_cosine(x) + self.exp_scale


class Slotted[T]:
    __slots__ = ("last", "scale")
    instances: ClassVar = []

    def __init__(self, scale):
        self.scale = scale
        Slotted.instances.append(self)

    def __mul__(self, x):
        self.last = math.exp(self.scale * x)
        return self.last


@dataclass(frozen=True, slots=True)
class Settings:
    scale: float
    activation: object = field(default=compute_exp)

    def apply_activation(self, x):
        return self.activation(math.sin(self.scale * x))


class Point(NamedTuple):
    x: float
    y: float = 2.0

    def compute_norm(self):
        return math.hypot(self.x, self.y)


class Link(Enum):
    LOG = 1


def double_result(function):
    @functools.wraps(function)
    def call_function(*args):
        return 2 * function(*args)

    return call_function


@double_result
@np.errstate(over="ignore")
@functools.lru_cache
def compute_decorated(x):
    return math.exp(x)


def import_and_call(x):
    from math import exp

    import scipy.special as special

    return exp(x[0]) + special.logsumexp(x)


def assign_into_copies(x):
    matrix, grid = TEMPLATE.copy(), np.linspace(0, 1, 5)
    matrix[0], grid[1:4] = x, x**2 + np.sort(TEMPLATE)[0]
    return np.sum(matrix**2) + grid @ grid


def compare_identities(x):
    checks = LAYERS[3] is FIRST_LAYERS[3], isinstance(LAYERS[0], Layer), LAYERS[1] in LAYER_SET
    return x[0] * sum(checks) + (SETTINGS.activation is compute_exp) + (LINK is Link.LOG)


def match_class(x):
    match replace(SETTINGS, scale=x[0]):
        case Settings(scale):
            return math.exp(scale)


LAYERS = [Dense(k + 1.0) for k in range(40)]
FIRST_LAYERS, LAYER_SET = deque(LAYERS[:4]), set(LAYERS)
WEIGHTS = OrderedDict((layer, k) for k, layer in enumerate(LAYERS))
FUNCTIONS = defaultdict(list, {k: functools.partial(compute_exp) for k in range(40)})
HELPERS = SimpleNamespace(reduce=lambda x: logsumexp(x), vectorized=np.vectorize(compute_exp))
SLOTTED, SETTINGS, LINK, TEMPLATE = Slotted(2.0), Settings(2.0), Link.LOG, np.ones((2, 3))
SETTING_WEIGHTS = {Settings(2.0): 3.0}
MODULE = ModuleType("user_helpers")
exec("from math import exp\ndef compute(x): return exp(x)", vars(MODULE))

OBJECTIVES = {
    "objects as keys": lambda x: sum(WEIGHTS[layer] * layer(x[0]) for layer in LAYERS),
    "equal keys": lambda x: SETTING_WEIGHTS[SETTINGS] * SETTING_WEIGHTS[Settings(2.0)] * x[0],
    "long dict": lambda x: FUNCTIONS[39](x[0]),
    "namespace": lambda x: HELPERS.reduce(x) + HELPERS.vectorized(x).sum(),
    "new instance": lambda x: Dense(x[0])(x[1]) + Dense.from_log(x[2])(x[0]),
    "slots": lambda x: SLOTTED * x[0] + Slotted(x[1]) * x[2],
    "dataclass": lambda x: SETTINGS.apply_activation(x[0]) + Settings(x[1]).apply_activation(2),
    "named tuple": lambda x: Point(x[0]).compute_norm() + Point(1)._replace(y=x[1]).compute_norm(),
    "decorators": lambda x: compute_decorated(float(x[0])) + compute_decorated(1.0),
    "module": lambda x: MODULE.compute(x[0]),
    **{
        f.__name__: f
        for f in (import_and_call, assign_into_copies, compare_identities, match_class)
    },
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_rebound_function_is_traced(name):
    assert_trace_matches(OBJECTIVES[name], POINT, interpreted_modes=[True])


def test_no_tracer_or_proxy_is_left_in_user_objects():
    table, state = [[0.0] for _ in range(40)], SimpleNamespace(log=deque())
    layer, subclasses = Dense(2.0), Layer.__subclasses__()

    append = state.log.append

    def compute_loss(x):
        append(x[0])
        table[39][0] = layer.output = compute_loss.last = Dense.last = x[0]
        state.log.append(x[0])
        return (SLOTTED * x[0] + Slotted(x[0]) * 1.0 + layer(x[0]) - 9) ** 2

    assert fastgd.minimize(compute_loss, [0.5]).compiled
    stored = [table[39][0], layer.output, compute_loss.last, Dense.last, SLOTTED.last, *state.log]
    assert all(isinstance(value, float) for value in stored)
    assert {type(instance) for instance in Slotted.instances} == {Slotted}
    assert Layer.__subclasses__() == subclasses


@pytest.mark.parametrize("solver", ["minimize", "train"])
def test_parameters_may_have_objects_as_keys_and_methods(solver):
    layers, start = LAYERS[:2], Point(1.0, 1.0)

    def compute_loss(params, target=3.0):
        assert all(isinstance(point, Point) for point in params.values())
        return sum(np.mean((params[layer].compute_norm() - target) ** 2) for layer in layers)

    data = [(np.full(8, 3.0),)] if solver == "train" else []
    result = getattr(fastgd, solver)(compute_loss, dict.fromkeys(layers, start), *data)
    assert solver == "train" or result.compiled
    assert [result.x[layer].compute_norm() for layer in layers] == pytest.approx([3, 3], 1e-3)
