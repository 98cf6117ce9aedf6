"""What a network tells its optimizers of its parameters, so that they need not know any by name."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from torch import nn

LINEAR_LAYERS = (nn.Linear, nn.Conv1d, nn.MultiheadAttention)


class Role(Enum):
    HIDDEN = auto()
    """Its kernels may learn under Muon."""
    BOUNDARY = auto()
    """The first or the last layer, whose kernels Muon should not make orthogonal."""
    PRETRAINED = auto()
    """It learns at a share of the rate, and never under Muon."""


class ParameterGroup(NamedTuple):
    role: Role
    parameters: list[nn.Parameter]


def parameter_groups(module: nn.Module, role: Role, layers: Iterable[nn.Module]) -> list[ParameterGroup]:
    """All of `module`'s parameters: those of `layers` under `role`, and the rest as hidden."""
    special = dict.fromkeys(parameter for layer in layers for parameter in layer.parameters())
    hidden = [parameter for parameter in module.parameters() if parameter not in special]
    return [ParameterGroup(role, list(special)), ParameterGroup(Role.HIDDEN, hidden)]


def is_kernel(parameter: nn.Parameter) -> bool:
    return parameter.ndim == 4


def linear_weights(module: nn.Module) -> set[nn.Parameter]:
    """By their layers, since a bias or an embedding may have two dimensions too."""
    layers = [layer for layer in module.modules() if isinstance(layer, LINEAR_LAYERS)]
    return {parameter for layer in layers for parameter in layer.parameters() if parameter.ndim > 1}
