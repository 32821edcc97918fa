"""An order of a head's outputs, in which the largest must be exact."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from lutjax.ops.common.expressions import Expression


class Ranking(NamedTuple):
    """Outputs are compared as `expression(logits, *operands)`, or else as they are.

    Attributes:
        expression: monotonic in the logits.
        resolution: the relative difference under which two values may round to the same one. An
            estimate must not tie with an exact output.
    """

    expression: Expression | None
    resolution: float

    def compute_bounds(
        self, transform: Callable[[Any], Any], estimates: Any, margins: Any, select: Any
    ) -> Any:
        """Returns upper bounds on the transformed logits, for arrays or for a kernel's values.

        An output that does not depend on its logit, as a masked one, has the bound -inf.

        Args:
            transform: evaluates `expression`.
            estimates: of the logits.
            margins: the largest error to allow for.
            select: `jnp.where`, or its equivalent.
        """
        if self.expression is None:
            return estimates + margins
        # Both ends, since a run-time factor may be negative.
        high, low = estimates + margins, estimates - margins
        first, second = transform(high), transform(low)
        is_constant = (first == second) & (high > low)
        return select(is_constant, -math.inf, select(first < second, second, first))
