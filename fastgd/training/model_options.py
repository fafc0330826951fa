"""The options of `train` that change a step, validated and resolved for each parameter."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from fastgd import checks
from fastgd.compiler.programs.step_spec import ParameterUpdate
from fastgd.data.structure import ParameterTree
from fastgd.training.model_tree import ModelTree


class ModelOptions(NamedTuple):
    seed: int = 0
    clip_norm: float | None = None
    # For each parameter; empty for the default.
    rate_factors: tuple[float, ...] = ()
    weight_decays: tuple[float, ...] = ()

    def list_updates(self, structure: ModelTree) -> tuple[ParameterUpdate, ...]:
        """Return how a step treats each leaf of the model."""
        updates = [
            ParameterUpdate(factor > 0, factor not in (0, 1), factor > 0 and decay > 0)
            for factor, decay in zip(self.rate_factors, self.weight_decays, strict=True)
        ] or [ParameterUpdate()] * structure.parameter_count
        state_count = len(structure.leaves) - structure.parameter_count
        return *updates, *[ParameterUpdate(is_trained=False)] * state_count

    @property
    def changes_update(self) -> bool:
        """Whether an update is more than the rule applied to the gradient of the trained leaves."""
        return bool({*self.rate_factors} - {0, 1} or self.clip_norm or any(self.weight_decays))

    def unfreezes_parameter(self, previous_settings: list[float]) -> bool:
        """Return whether a parameter is trained that another run's `list_settings` froze."""
        pairs = zip(previous_settings[1:], self.rate_factors, strict=False)
        return any(factor and not previous_factor for previous_factor, factor in pairs)

    def list_settings(self) -> list[float]:
        """Return the numbers that a resumed run must share; none for the defaults."""
        is_default = not self.changes_update and all(self.rate_factors)
        return [] if is_default else [self.clip_norm or 0, *self.rate_factors, *self.weight_decays]


def _name_children(tree: ParameterTree) -> dict[Hashable, ParameterTree]:
    children = tree.children or {}
    names = getattr(tree.container_type, "_fields", children)
    return dict(zip(names, children.values(), strict=True))


def _list_nested_names(tree: ParameterTree) -> Iterator[Hashable]:
    """Yield the names in `tree` at any depth. Positions in a list are not names."""
    for name, child in _name_children(tree).items():
        if isinstance(name, str):
            yield name
        yield from _list_nested_names(child)


def _resolve_values(
    name: str, value: Any, tree: ParameterTree, default: float, inherited: Mapping[Hashable, Any]
) -> list[float]:
    """Return one number for each leaf of `tree`. `inherited` has the names from outer levels."""
    children = _name_children(tree)
    if isinstance(value, list | tuple) and children and tree.container_type is not dict:
        if len(value) != len(children):
            raise ValueError(f"{name} has {len(value)} items, but {tree.name} has {len(children)}")
        value = dict(zip(children, value, strict=True))
    if not isinstance(value, Mapping):
        default, value = checks.check_real(name, value, 0.0), {}
        if not inherited:
            return [default] * len(tree.leaves)
    if ... in value:
        default = checks.check_real(f"{name}[...]", value[...], 0.0)
    # A name that is not a child's applies wherever it stands further down.
    nested = {key: item for key, item in value.items() if key is not ... and key not in children}
    known_names = dict.fromkeys([*children, *_list_nested_names(tree)])
    for key in nested:
        if key not in known_names:
            hint = f"; its names are {[*known_names]!s:.200}" if children else ""
            raise ValueError(f"{name} has the key {key!r}, which is not in {tree.name}{hint}")
    outer_items = {key: item for key, item in inherited.items() if key in children}
    value = {**outer_items, **value}
    nested = {**inherited, **nested}
    numbers = [] if children else [default]
    for key, child in children.items():
        if key in value:
            numbers += _resolve_values(f"{name}[{key!r}]", value[key], child, default, nested)
        else:
            numbers += _resolve_values(name, {}, child, default, nested)
    return numbers


def as_model_options(
    structure: ParameterTree,
    *,
    seed: int,
    clip_norm: object,
    weight_decay: object,
    learning_rate_factor: object,
) -> ModelOptions:
    """Validate the arguments of `train` against the parameters' `structure`."""
    factors = _resolve_values("learning_rate_factor", learning_rate_factor, structure, 1.0, {})
    if not any(factors):
        raise ValueError("learning_rate_factor is 0 for every parameter, so none can be trained")
    return ModelOptions(
        seed,
        None if clip_norm is None else checks.check_positive("clip_norm", clip_norm),
        tuple(factors),
        tuple(_resolve_values("weight_decay", weight_decay, structure, 0.0, {})),
    )
