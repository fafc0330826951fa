"""The factorisations of `bench_train` in Surprise, which uses float64 and does not shuffle."""

import numpy as np
import pandas as pd
import surprise

from scripts.benchmarks.peer_process import Runner


class PresetRandomState(np.random.RandomState):
    """Returns `arrays` from successive `normal` calls: `SVD` takes no initial parameters."""

    def __init__(self, *arrays):
        super().__init__()
        self._arrays = iter(arrays)

    def normal(self, *args, **kwargs):
        return next(self._arrays).astype(np.float64)


def build_runners(workload, _orders):
    frame = pd.DataFrame(dict(zip(("user", "item", "rating"), workload.data, strict=True)))
    trainset = surprise.Dataset.load_from_df(frame, surprise.Reader()).build_full_trainset()
    users = np.array([trainset.to_raw_uid(index) for index in trainset.all_users()])
    items = np.array([trainset.to_raw_iid(index) for index in trainset.all_items()])
    U, V = workload.params["U"][users], workload.params["V"][items]

    def fit_model(epochs):
        return surprise.SVD(
            U.shape[1], epochs, lr_all=workload.learning_rate, random_state=PresetRandomState(U, V)
        ).fit(trainset)

    def compute_loss(model):
        params = {name: array.copy() for name, array in workload.params.items()}
        params["U"][users], params["of_user"][users] = model.pu, model.bu
        params["V"][items], params["of_item"][items] = model.qi, model.bi
        return workload.compute_loss(params)

    return {"SVD": Runner(fit_model, compute_loss)}
