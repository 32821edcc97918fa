"""A reference convolution and its gradients, in NumPy and float64."""

import dataclasses

import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class ReferenceConv:
    """A convolution of `[batch, *spatial, features]` with `[*taps, features // groups, filters]`.

    Each field has one entry per spatial axis.
    """

    strides: tuple
    dilation: tuple
    input_dilation: tuple
    padding: tuple

    def get_output_sizes(self, sizes, taps):
        """Returns the spatial output shape for input shape `sizes` and kernel shape `taps`."""
        axes = zip(sizes, taps, *dataclasses.astuple(self), strict=True)
        return [
            max(
                ((size - 1) * input_dilation + sum(padding) - (tap_count - 1) * dilation) // stride
                + 1,
                0,
            )
            for size, tap_count, stride, dilation, input_dilation, padding in axes
        ]

    def convolve(self, x, kernel):
        x, kernel = _split_groups(x, kernel)
        y = np.zeros(
            (len(x), *self.get_output_sizes(x.shape[1:-2], kernel.shape[:-3]), *kernel.shape[-2:])
        )
        for tap, inputs, outputs in self._iterate_tap_indices(x, kernel):
            y[outputs] += np.einsum("...gc,cgf->...gf", x[inputs], kernel[tap])
        return y.reshape(*y.shape[:-2], y.shape[-2] * y.shape[-1])

    def compute_gradients(self, x, kernel, cotangent):
        """Returns the cotangents of `x` and `kernel`."""
        shapes = np.shape(x), np.shape(kernel)
        x, kernel = _split_groups(x, kernel)
        dy = np.asarray(cotangent, np.float64).reshape(*cotangent.shape[:-1], *kernel.shape[-2:])
        dx, dk = np.zeros_like(x), np.zeros_like(kernel)
        for tap, inputs, outputs in self._iterate_tap_indices(x, kernel):
            dx[inputs] += np.einsum("...gf,cgf->...gc", dy[outputs], kernel[tap])
            rows = (part.reshape(-1, *part.shape[-2:]) for part in (x[inputs], dy[outputs]))
            dk[tap] = np.einsum("ngc,ngf->cgf", *rows)
        return dx.reshape(shapes[0]), dk.reshape(shapes[1])

    def convolve_with_lax(self, x, kernel, layouts=None):
        """Computes the convolution with `lax`, transposing to and from `layouts` if given."""
        spatial = "DHW"[-len(self.strides) :]
        default_layouts = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
        layouts, groups = layouts or default_layouts, x.shape[-1] // kernel.shape[-2]
        x = x.transpose([default_layouts[0].index(name) for name in layouts[0]])
        kernel = kernel.transpose([default_layouts[1].index(name) for name in layouts[1]])
        # lax expects per-axis arguments in the order of the kernel's spatial axes.
        order = [spatial.index(name) for name in layouts[1] if name in spatial]
        geometry = self.strides, self.padding, self.input_dilation, self.dilation
        geometry = ([values[axis] for axis in order] for values in geometry)
        y = lax.conv_general_dilated(x, kernel, *geometry, layouts, groups)
        return y.transpose([layouts[2].index(name) for name in default_layouts[2]])

    def _iterate_tap_indices(self, x, kernel):
        """Yields each tap with the indices of the inputs it reads and the outputs it adds to."""
        sizes, taps = x.shape[1:-2], kernel.shape[:-3]
        output_sizes = self.get_output_sizes(sizes, taps)
        for tap in np.ndindex(taps):
            inputs, outputs = [], []
            for axis, output_size in enumerate(output_sizes):
                positions = (
                    np.arange(output_size) * self.strides[axis] + tap[axis] * self.dilation[axis]
                )
                index, remainder = np.divmod(
                    positions - self.padding[axis][0], self.input_dilation[axis]
                )
                is_valid = (remainder == 0) & (index >= 0) & (index < sizes[axis])
                inputs.append(index[is_valid])
                outputs.append(np.flatnonzero(is_valid))
            yield tap, (slice(None), *np.ix_(*inputs)), (slice(None), *np.ix_(*outputs))


def _split_groups(x, kernel):
    x, kernel = np.asarray(x, np.float64), np.asarray(kernel, np.float64)
    groups = x.shape[-1] // kernel.shape[-2]
    return (
        x.reshape(*x.shape[:-1], groups, kernel.shape[-2]),
        kernel.reshape(*kernel.shape[:-1], groups, -1),
    )
