"""The built-in losses by name, and conversion of the `loss` argument."""

from dataclasses import fields

from fastgd import checks
from fastgd.kernels.model.losses import classification, log_link, regression
from fastgd.kernels.model.losses.base import Loss
from fastgd.runtime.jit import collect_named_classes

# The classes that define `option_name`. Those without fields can be selected by that name.
LOSSES = collect_named_classes(vars(regression) | vars(classification) | vars(log_link))
_LOSSES_BY_NAME: dict[str, Loss] = {
    name: loss_class() for name, loss_class in LOSSES.items() if not fields(loss_class)
}


def as_loss(loss: object) -> Loss:
    if isinstance(loss, Loss):
        return loss.get_canonical_form()
    alternatives = "a Huber(delta), Quantile(q), Tweedie(power) or function of (z, y)"
    return _LOSSES_BY_NAME[
        checks.check_choice("loss", loss, _LOSSES_BY_NAME, alternatives=alternatives)
    ]
