"""The numerics of lutjax as pure functions on arrays, usable without `optimize`."""

from lutjax.ops.common.clustering import NormBand, dissimilarity
from lutjax.ops.conv.functions import (
    avg_pool_grad,
    conv_input_grad,
    conv_kernel_grad,
    conv_transpose,
    depthwise_conv,
    upsample_conv,
)
from lutjax.ops.head.clustered import ClusteredHead
from lutjax.ops.head.fitting import cluster_head, sketch_head
from lutjax.ops.head.logits import head_logits
from lutjax.ops.lookup.functions import lookup_conv, lookup_pool
from lutjax.ops.lookup.table import LookupTable, build_table
from lutjax.ops.zeros.convolution import predict_zeros, skip_zeros_conv
from lutjax.ops.zeros.sampling import Sampling

__all__ = [
    "ClusteredHead",
    "LookupTable",
    "NormBand",
    "Sampling",
    "avg_pool_grad",
    "build_table",
    "cluster_head",
    "conv_input_grad",
    "conv_kernel_grad",
    "conv_transpose",
    "depthwise_conv",
    "dissimilarity",
    "head_logits",
    "lookup_conv",
    "lookup_pool",
    "predict_zeros",
    "sketch_head",
    "skip_zeros_conv",
    "upsample_conv",
]
