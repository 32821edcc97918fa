"""Compares an approximate output layer's distributions with the original's."""

from collections.abc import Callable, Mapping

import numpy as np
import scipy.special
from tabulate import tabulate

# Hidden states, and the token that follows each if that is known.
type Dataset = tuple[np.ndarray, np.ndarray | None]

_CHUNK_ROWS, _TOP_K, _TOP_P = 64, 50, 0.9
_COLUMNS = {
    "head": "",
    "data": "",
    "agreement": ".2%",
    "total variation": ".4f",
    f"top-{_TOP_K}": ".5f",
    f"top-p {_TOP_P}": ".4f",
    "KL": ".4f",
    "perplexity": "+.2%",
}


def print_fidelity(
    weights: np.ndarray,
    heads: Mapping[str, Callable[[np.ndarray], np.ndarray]],
    datasets: Mapping[str, Dataset],
) -> None:
    """Prints a row for each head, which maps one row to its logits, on each dataset."""
    rows = []
    for data_name, (hidden, labels) in datasets.items():
        metrics: dict[str, list[np.ndarray]] = {name: [] for name in heads}
        for start in range(0, len(hidden), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            expected = _list_distributions(hidden[chunk] @ weights.T)
            for name, run_head in heads.items():
                logits = np.concatenate([run_head(row[None]) for row in hidden[chunk]])
                chunk_labels = None if labels is None else labels[chunk]
                metrics[name].append(_compare(_list_distributions(logits), expected, chunk_labels))
        for name, chunks in metrics.items():
            *means, loss_change = np.hstack(chunks).mean(1)
            rows.append(
                [name, data_name, *means, None if labels is None else np.expm1(loss_change)]
            )
    print(tabulate(rows, list(_COLUMNS), "github", list(_COLUMNS.values())), end="\n\n")


def _list_distributions(logits: np.ndarray) -> list[np.ndarray]:
    """Returns the softmax, and the distributions that top-k and top-p sampling draw from."""
    full = np.maximum(scipy.special.softmax(logits, 1), 1e-35)
    descending = np.sort(full)[:, ::-1]
    ranks = (descending.cumsum(1) < _TOP_P).sum(1, keepdims=True)
    cutoffs = descending[:, _TOP_K - 1, None], np.take_along_axis(descending, ranks, 1)
    truncated = (full * (full >= cutoff) for cutoff in cutoffs)
    return [full, *(masses / masses.sum(1, keepdims=True) for masses in truncated)]


def _compare(
    actual: list[np.ndarray], expected: list[np.ndarray], labels: np.ndarray | None
) -> np.ndarray:
    """Returns the metrics of `_COLUMNS` for each row, with the change in loss last."""
    log_ratios = np.log(expected[0]) - np.log(actual[0])
    return np.array(
        [
            actual[0].argmax(1) == expected[0].argmax(1),
            *(abs(q - p).sum(1) / 2 for q, p in zip(actual, expected, strict=True)),
            (expected[0] * log_ratios).sum(1),
            log_ratios[np.arange(len(log_ratios)), 0 if labels is None else labels],
        ]
    )
