"""What is computed from a pandas object has pandas' meaning, in value and in gradient."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from fastgd.compiler.frontend.tracing import Tracing
from tests.compiler.test_tracing import assert_trace_matches

RNG = np.random.default_rng(0)
POINT, LABELS = RNG.uniform(0.2, 0.9, 3), RNG.permutation(9)
FRAME = pd.DataFrame(RNG.uniform(1, 2, (9, 3)), LABELS, [*"abc"])
TABLE = FRAME.assign(key=[*"uvuwvuwuv"])
GAPPED = FRAME.a.mask(np.isin(np.arange(9), [0, 4]))


def make_series(x):
    return np.sin(FRAME @ x * 3)


def assign_elements(x):
    series = alias = make_series(x)
    series[series < 0] = x[0]
    series.iloc[:2] = x[1:]
    series *= FRAME.b.sort_index()
    table = TABLE.assign(d=series.sort_index(), e=lambda t: t.d * t.a)
    table["a"] += x[0]
    table.loc[table.b > 1.5, "e"] = 0.7
    return [alias, table.e, table[["a", "d"]].std(), table[table.e > 0.5].d.var()]


def summarize_groups(x):
    groups = TABLE.assign(d=GAPPED * x[0] + FRAME.b * x[1]).groupby("key").d
    return [
        *(getattr(groups, name)() for name in ("sum", "mean", "std", "max", "cumsum", "diff")),
        groups.transform("min"),
        TABLE.assign(d=make_series(x)).sort_values("a").groupby("key").d.std(),
        groups.transform(lambda part: part - part.mean()),
        make_series(x).groupby(TABLE.key.sort_index()).sum()["v"],
    ]


CALLS = {
    "reductions": lambda x: [
        getattr(values, name)()
        for values in (make_series(x), GAPPED * x[0] + x[1], FRAME * x)
        for name in ("sum", "prod", "mean", "var", "std", "min", "max", "median", "count")
    ],
    "numpy functions": lambda x: [
        *(function(GAPPED ** x[0]) for function in (np.std, np.mean, np.sum, np.cumsum, np.max)),
        np.sum(FRAME * x),
        np.maximum(FRAME.a, 2 * x[0]).std(),
        np.clip(FRAME.a, x[0], 1 + x[1]).var(),
        np.where(FRAME.a > 1.5, make_series(x), 0).std(),
        special.expit(x[0] - FRAME.a).std(),
        stats.norm.logpdf(FRAME.a, make_series(x), x[0]).std(),
        make_series(x).to_numpy().std(),
    ],
    "scans": lambda x: [
        getattr(GAPPED * make_series(x), name)()
        for name in ("cumsum", "cumprod", "cummax", "cummin", "ffill", "dropna", "abs")
    ],
    "shifts": lambda x: [
        (make_series(x).shift() * x[0]).iloc[1:],
        make_series(x).shift(-2, fill_value=x[0]),
        (FRAME**x).diff().fillna(x[1]),
        (FRAME.a + x[0]).pct_change().dropna().std(),
    ],
    "windows": lambda x: [
        *(getattr(make_series(x).rolling(3), name)() for name in ("sum", "mean", "std", "max")),
        (GAPPED ** x[0]).rolling(4, min_periods=2, center=True).var(),
        (FRAME**x).expanding().mean(),
        (GAPPED ** x[0]).ewm(span=3).mean(),
        FRAME.ewm(alpha=x[0], adjust=False).mean(),
        make_series(x).ewm(halflife=2, min_periods=2).mean(),
    ],
    "alignment": lambda x: [
        make_series(x).iloc[1:] - make_series(x).iloc[:-1] ** 2,
        make_series(x)[3] + make_series(x).loc[[1, 2]],
        FRAME * pd.Series(x, [*"cab"]),
        FRAME @ pd.Series({"c": x[0], "b": x[1], "a": 2.0}),
        FRAME.mul(make_series(x), axis=0).sum(axis=1),
        FRAME.sub(x).div(FRAME.a, axis="index").T.mean(),
        TABLE.key.map(dict(zip("uvw", x, strict=True))),
        x @ (FRAME * x).cov() @ x,
    ],
    "selections": lambda x: [
        make_series(x).clip(lower=0),
        FRAME.a.clip(upper=1 + x[0]),
        FRAME.a.where(make_series(x) > 0, x[0]),
        make_series(x).mask(FRAME.a > 1.5),
        make_series(x).quantile([0.1, 0.7]),
        make_series(x).nlargest(3),
        make_series(x).corr(GAPPED),
    ],
    "constructors": lambda x: [
        pd.DataFrame(FRAME.to_numpy() * x).std(),
        pd.DataFrame({"p": x, "q": x**2}).assign(r=lambda t: t.p * t.q).var(axis=1),
        pd.DataFrame({"key": [*"uvu"], "p": x}).groupby("key")["p"].mean(),
        pd.concat([make_series(x), GAPPED.iloc[2:]], axis=1).max(axis=1),
        FRAME.apply(lambda row: row.a ** x[0], axis=1).std(),
    ],
    "builtins": lambda x: [
        sum(make_series(x)) * max(make_series(x)),
        x * isinstance(make_series(x), pd.Series) * isinstance(FRAME, pd.DataFrame),
    ],
    "assignments": assign_elements,
    "groups": summarize_groups,
}


@pytest.mark.parametrize("name", CALLS)
def test_value_and_gradient(name):
    def compute_objective(x):
        values = np.concatenate([np.ravel(part) for part in CALLS[name](x)])
        return np.sum(np.where(np.isnan(values), 7.0, values) * np.cos(np.arange(len(values))))

    assert_trace_matches(compute_objective, POINT, interpreted_modes=(True,))


def test_unknown_method_is_refused():
    with pytest.raises(AttributeError, match="rank"):
        Tracing(lambda rebind, x: rebind(make_series)(x).rank()).trace_at(POINT)
