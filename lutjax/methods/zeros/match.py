"""A convolution that `SkipZeros` can rewrite."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from lutjax.graph.nodes import Value
from lutjax.graph.patterns.convolution import Convolution
from lutjax.methods.strides.rewrite_group import StridesMatch, list_kernel_forms
from lutjax.methods.zeros.pattern import ConvReluMatch
from lutjax.planning.rules import Match


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ZerosMatch(Match):
    """It has at least one of `layer` and `exact`.

    Attributes:
        layer: the convolution with its ReLU, if its zeros can be predicted.
        exact: the same convolution as `SplitStrides` computes it, whose constant regions can be
            skipped.
    """

    conv: Convolution
    layer: ConvReluMatch | None
    exact: StridesMatch | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The output's shape, as `[batch, *spatial, channels]`."""
        return tuple(self.conv.geometry.output_shape)

    @property
    def macs(self) -> int:
        return count_macs(self.conv)

    @property
    def inputs(self) -> list[Value]:
        predicted = self.layer.inputs if self.layer else ()
        return list(dict.fromkeys([*predicted, *(self.exact.layer.inputs if self.exact else ())]))

    @property
    def runtime_inputs(self) -> list[Value]:
        return [value for value in self.inputs if not value.is_input_independent]

    def list_kernel_forms(self, weights: Mapping[str, Any]) -> list[str]:
        """Returns the forms of the exact rule's kernel that are worth timing, the best first."""
        return list_kernel_forms(self.exact, weights) if self.exact else []


def count_macs(conv: Convolution) -> int:
    products = math.prod(conv.output.shape) * math.prod(conv.kernel_shape[:-1])
    return products // math.prod(conv.input_dilation)
