"""Benchmarks `PruneHead` on language models and classifiers: fidelity, and the head's time."""

import collections
import functools
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
import torch

import lutjax
from benchmarks import whisper
from benchmarks.fidelity import Dataset, print_fidelity
from benchmarks.harness import Row, Setup, calibrate_rule
from benchmarks.peers import IS_GPU, build_jax_setups, build_session_setups, build_torch_setups
from benchmarks.scalable import draw_clustered_head
from benchmarks.zeros import PROMPT_DIRECTORY
from examples import language_models

PASSAGE_LENGTH, CALIBRATION_PASSAGE_COUNT, HELD_OUT_PASSAGE_COUNT = 128, 96, 32
BATCH_SIZES = (1, 8, 64, 512)


def generate_language_model_rows(name: str) -> Iterator[Row]:
    """Yields the head's rows for the pretrained model `name`, and prints its fidelity."""
    pretrained = language_models.load_pretrained(name)
    model, params = pretrained.model, pretrained.params
    compute_hidden = jax.jit(functools.partial(model.apply, method="compute_hidden"))

    def make_dataset(texts: list[str], passage_count: int) -> Dataset:
        passages = pretrained.encode_passages(texts, passage_count, PASSAGE_LENGTH + 1)
        hidden = [compute_hidden(params, tokens[None, :-1])[0][0] for tokens in passages]
        return np.concatenate(hidden), passages[:, 1:].ravel()

    reviews = language_models.load_reviews()
    manual = re.findall(".{1500}", " ".join(" ".join(topics.values()).split()))
    calibration, _ = make_dataset(reviews[::2], CALIBRATION_PASSAGE_COUNT)
    datasets = {
        "other reviews": make_dataset(reviews[1::2], HELD_OUT_PASSAGE_COUNT),
        "Python's manual": make_dataset(manual[::4], HELD_OUT_PASSAGE_COUNT),
    }
    yield from _generate_head_rows(
        name, params["params"]["wte"]["embedding"], calibration, datasets
    )


def generate_whisper_rows() -> Iterator[Row]:
    weights, hidden = whisper.transcribe_recordings(PROMPT_DIRECTORY)
    datasets: dict[str, Dataset] = {"other prompts": (hidden[-1024:], None)}
    yield from _generate_head_rows(whisper.NAME, weights, hidden[:-1024], datasets)


class _ReviewClassifier(nn.Module):
    """Predicts which of 20,000 reviews a sample of words comes from."""

    def setup(self) -> None:
        self.embed, self.norm = nn.Embed(30_000, 256), nn.LayerNorm()
        self.head = nn.Dense(20_000, use_bias=False)

    def compute_hidden(self, words: jax.Array) -> jax.Array:
        return self.norm(self.embed(words).mean(-2))

    def __call__(self, words: jax.Array) -> jax.Array:
        return self.head(self.compute_hidden(words))


def generate_classifier_rows() -> Iterator[Row]:
    """Trains `_ReviewClassifier`, and yields its head's rows."""
    texts = [re.findall(r"\w+", text.lower()) for text in language_models.load_reviews()[:20_000]]
    counts = collections.Counter(word for text in texts for word in text)
    word_ids = {word: index for index, (word, _) in enumerate(counts.most_common(30_200)[200:])}
    documents = [[word_ids[word] for word in text if word in word_ids] or [0] for text in texts]
    model, optimizer, rng = _ReviewClassifier(), optax.adam(1e-2), np.random.default_rng(0)

    def draw_batch(batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        labels = rng.integers(len(documents), size=batch_size)
        return np.array([rng.choice(documents[label], 24) for label in labels]), labels

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params: Any, opt_state: Any, words: jax.Array, labels: jax.Array) -> Any:
        def compute_loss(params: Any) -> jax.Array:
            logits = model.apply(params, words)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        updates, opt_state = optimizer.update(jax.grad(compute_loss)(params), opt_state)
        return optax.apply_updates(params, updates), opt_state

    params = model.init(jax.random.key(0), draw_batch(1)[0])
    opt_state = optimizer.init(params)
    for _ in range(400):
        params, opt_state = train_step(params, opt_state, *draw_batch(512))
    (words, _), (held_out_words, labels) = draw_batch(16384), draw_batch(4096)
    calibration, held_out = (
        np.asarray(model.apply(params, x, method="compute_hidden")) for x in (words, held_out_words)
    )
    weights, datasets = params["params"]["head"]["kernel"].T, {"other words": (held_out, labels)}
    yield from _generate_head_rows("20,000 reviews", weights, calibration, datasets, is_tied=False)


def generate_synthetic_rows() -> Iterator[Row]:
    weights, hidden = draw_clustered_head(250_000, 1024, 9216)
    datasets: dict[str, Dataset] = {"other rows": (hidden[8192:], None)}
    yield from _generate_head_rows("250,000 x 1,024", jnp.asarray(weights), hidden[:8192], datasets)


def _generate_head_rows(
    name: str,
    weights: jax.Array,
    calibration: np.ndarray,
    datasets: Mapping[str, Dataset],
    *,
    is_tied: bool = True,
) -> Iterator[Row]:
    """Prints the head's fidelity, and yields a row for it at each of `BATCH_SIZES`.

    The head is optimized at batch 1, in the model's weight layout. JAX is timed in both layouts.

    Args:
        name: the model's name.
        weights: `[output_count, feature_count]`.
        calibration: hidden states to calibrate on, `[row_count, feature_count]`.
        datasets: to evaluate on. The first is also timed on.
        is_tied: whether the model stores `weights` as an embedding, and not transposed.
    """
    layouts = [(lambda matrix, hidden: jnp.inner(hidden, matrix), weights)]
    layouts += [(lambda matrix, hidden: hidden @ matrix, weights.T)]
    fn, params = layouts[0 if is_tied else 1]
    rule, (held_out, _) = lutjax.PruneHead(), next(iter(datasets.values()))
    apply, state = calibrate_rule(name, rule, fn, params, calibration[:1], [calibration])
    int8_setups = [] if IS_GPU else _build_int8_setups(np.asarray(weights))
    heads = {"lutjax": lambda x: np.asarray(apply(state, x))}
    if int8_setups:
        heads["int8"] = lambda x: int8_setups[0].run(int8_setups[0].convert_input(x))
    print_fidelity(np.asarray(weights), heads, datasets)
    chunks = np.split(held_out, 16)
    expected = np.concatenate([np.argmax(jnp.inner(x, weights), 1) for x in chunks])
    agreement = float(np.mean(np.hstack([apply(state, x).argmax(1) for x in chunks]) == expected))
    linear = torch.nn.Linear(*weights.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.data = torch.from_numpy(np.array(weights))
    inner_setups, transposed_setups = (build_jax_setups(jax.jit(f), w) for f, w in layouts)
    faiss_setups = [] if IS_GPU else _build_faiss_setups(weights, held_out, expected, agreement)
    for batch_size in (size for size in BATCH_SIZES if size * weights.size < 2**35):
        inputs = list(held_out.reshape(-1, batch_size, held_out.shape[1]))
        implementations = {
            "jnp.inner": inner_setups,
            "JAX, transposed": transposed_setups,
            "PyTorch": build_torch_setups({"Linear": linear}, inputs[0]),
            "ONNX Runtime int8": int8_setups,
            "FAISS IVF": faiss_setups,
            "lutjax": build_jax_setups(apply, state),
            "lutjax under jit": build_jax_setups(jax.jit(apply), state),
        }
        approximate = tuple(implementations)[3:]
        row_name = f"head, batch {batch_size}"
        yield Row(row_name, inputs, implementations, approximate_names=approximate)


def _build_int8_setups(weights: np.ndarray) -> list[Setup]:
    """Applies ONNX Runtime's dynamic quantization, with a scale for each output."""
    from onnxruntime.quantization import quantize_dynamic  # not needed on a GPU

    output_count, feature_count = weights.shape
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 21]>
        head (float[rows, {feature_count}] x) => (float[rows, {output_count}] y) {{
            y = MatMul(x, kernel)
        }}"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights.T, "kernel"))
    with tempfile.TemporaryDirectory() as directory:
        quantize_dynamic(model, path := Path(directory, "head.onnx"), per_channel=True)
        return build_session_setups("int8", path.read_bytes())


def _build_faiss_setups(
    weights: jax.Array, queries: np.ndarray, top_indices: np.ndarray, agreement: float
) -> list[Setup]:
    """Builds IVF indexes that find `top_indices` for the fraction `agreement` of `queries`.

    Unlike the other implementations, they return only the largest output.
    """
    import faiss  # not needed on a GPU

    setups, centered_weights = [], np.asarray(weights) - np.asarray(weights).mean(0)
    for list_count in (256, 1024):
        index: Any = faiss.index_factory(
            weights.shape[1], f"IVF{list_count},Flat", faiss.METRIC_INNER_PRODUCT
        )
        index.train(centered_weights)
        index.add(centered_weights)
        top_lists = index.quantizer.assign(centered_weights[top_indices], 1)
        ranks = np.argmax(index.quantizer.assign(queries, list_count) == top_lists, 1)
        index.nprobe = 1 + int(np.quantile(ranks, agreement, method="inverted_cdf"))
        index.parallel_mode = 2  # over queries and lists, so that one query uses all cores
        search = functools.partial(index.search, k=1)
        setups.append(Setup(f"{index.nprobe} of {list_count} lists", np.asarray, search))
    return setups
