"""The stored form of each rule's config and precomputed data. Keys are the names in the file."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from lutjax.methods.head.rule import PruneHead
from lutjax.methods.lookup.rule import Lookup
from lutjax.methods.strides.rule import SplitStrides
from lutjax.methods.zeros.rule import SkipZeros
from lutjax.planning.rules import Rule
from lutjax.storage.heads import HEAD_ARRAY_NAMES
from lutjax.storage.values import decode_value, encode_value

_CONFIG_NAMES: dict[type, dict[str, str]] = {
    Lookup: {"reads_ngrams": "grouped", "shard_count": "shards"},
    PruneHead: {name: name for name in ("max_pruned_rows", "max_plain_rows", "is_sharded")},
}
_HEAD_ARRAY_KEYS = {stored: name for name, stored in HEAD_ARRAY_NAMES.items()}


def _encode_predictor(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "sampling": encode_value(fields["sampling"]),
        "keeps_live_tiles": bool(fields["keeps_live_tiles"]),
        "channel_groups": None if fields["groups"] is None else fields["groups"].tolist(),
    }


def _decode_predictor(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "sampling": decode_value(stored["sampling"]),
        "keeps_live_tiles": stored["keeps_live_tiles"],
        "groups": (groups := stored["channel_groups"]) and np.array(groups, np.int32),
    }


def encode_config(rule: Rule, config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a `RewriteGroup.config` as JSON."""
    if isinstance(rule, SkipZeros):
        predictors = [x and _encode_predictor(x) for x in config["predictors"]]
        return {"predictors": predictors} | {
            name: config[name] for name in ("kernel_forms", "tolerances")
        }
    if isinstance(rule, SplitStrides):
        return {"forms": list(config["forms"])}
    names = _CONFIG_NAMES.get(type(rule), {})
    return {stored: encode_value(config[name]) for stored, name in names.items()}


def decode_config(rule: Rule, stored_config: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `encode_config`."""
    if isinstance(rule, SkipZeros):
        predictors = [x and _decode_predictor(x) for x in stored_config["predictors"]]
        return {
            "predictors": predictors,
            "kernel_forms": stored_config.get("kernel_forms"),
            "tolerances": list(map(float, stored_config.get("tolerances", [0] * len(predictors)))),
        }
    if isinstance(rule, SplitStrides):  # format 1 has no config for it
        return {"forms": list(stored_config.get("forms", ()))}
    names = _CONFIG_NAMES.get(type(rule), {})
    return {name: stored_config[stored] for stored, name in names.items()}


def flatten_precomputed(rule: Rule, precomputed: Any) -> dict[str, Any]:
    """Returns the precomputed arrays by their stored names."""
    if isinstance(rule, PruneHead):
        return {HEAD_ARRAY_NAMES[name]: array for name, array in precomputed.items()}
    if isinstance(rule, SkipZeros):
        # Its packed weights are not stored.
        return {
            f"{index}/{'relative_' * (array.ndim == 2)}{name}": array
            for name in ("thresholds", "background")
            for index, array in dict(precomputed).get(name, {}).items()
        }
    if isinstance(rule, Lookup):
        leaves = jax.tree.leaves_with_path(precomputed)
        return {jax.tree_util.keystr(keys, simple=True, separator="/"): a for keys, a in leaves}
    return {"kernel": precomputed} if jax.tree.leaves(precomputed) else {}


def unflatten_precomputed(rule: Rule, arrays: Mapping[str, Any]) -> Any:
    """The inverse of `flatten_precomputed`, for arrays in the order that it gave."""
    if isinstance(rule, PruneHead):
        return {_HEAD_ARRAY_KEYS[stored]: array for stored, array in arrays.items()}
    if isinstance(rule, SkipZeros):
        arrays_by_name: dict[str, dict[str, Any]] = {}
        for stored, array in arrays.items():
            index, name = stored.split("/")
            arrays_by_name.setdefault(name.removeprefix("relative_"), {})[index] = array
        return arrays_by_name
    if isinstance(rule, Lookup):
        arrays_by_table: dict[str, list[Any]] = {}
        for name, array in arrays.items():
            arrays_by_table.setdefault(name.split("/")[0], []).append(array)
        return list(arrays_by_table.values())
    return arrays.get("kernel", ())
