"""The benchmark suites, by name."""

import functools
from collections.abc import Callable, Iterator

from benchmarks import (
    bags,
    decoding,
    discrete,
    heads,
    interfaces,
    lookup,
    scattered_zeros,
    slow_layers,
    strides,
    zeros,
)
from benchmarks.harness import Row
from examples.language_models import DISTILGPT2, SMOLLM2

SUITES: dict[str, Callable[[], Iterator[Row]]] = {
    "lookup": lookup.generate_text_cnn_rows,
    "lookup-variants": lookup.generate_variant_rows,
    "lookup-bags": bags.generate_bag_rows,
    "lookup-stems": discrete.generate_stem_rows,
    "lookup-models": discrete.generate_model_rows,
    "strides-layers": strides.generate_layer_rows,
    "strides-transposed": strides.generate_transposed_rows,
    "strides-models": strides.generate_model_rows,
    "strides-training": strides.generate_training_rows,
    "strides-slow-layers": slow_layers.generate_slow_layer_rows,
    "strides-speech": strides.generate_speech_rows,
    "head-distilgpt2": functools.partial(heads.generate_language_model_rows, DISTILGPT2),
    "head-smollm2": functools.partial(heads.generate_language_model_rows, SMOLLM2),
    "head-whisper": heads.generate_whisper_rows,
    "head-decoding": functools.partial(decoding.generate_decoding_rows, DISTILGPT2),
    "head-classifier": heads.generate_classifier_rows,
    "head-synthetic": heads.generate_synthetic_rows,
    "zeros-layers": zeros.generate_layer_rows,
    "zeros-scattered": scattered_zeros.generate_density_rows,
    "zeros-fashion": zeros.generate_fashion_rows,
    "zeros-encoder": zeros.generate_encoder_rows,
    "zeros-pages": zeros.generate_page_rows,
    "zeros-other-models": zeros.generate_other_model_rows,
    "zeros-speech": zeros.generate_speech_rows,
    "zeros-resnet": zeros.generate_resnet_rows,
    "interfaces": interfaces.generate_transformation_rows,
    "interfaces-ops": interfaces.generate_op_rows,
}
SUITES_WITH_GEOMETRIC_MEAN = {"strides-transposed"}
