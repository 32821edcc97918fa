"""Benchmarks whole decoding with a KV cache and a pruned head, greedy and sampled."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.functional as F

import lutjax
from benchmarks.harness import Row, calibrate_rule
from benchmarks.peers import build_jax_setups, build_torch_setup, to_torch
from examples import language_models

PROMPT_LENGTH, STEP_COUNT, TOP_K, TEMPERATURE = 16, 64, 50, 0.8


def generate_decoding_rows(name: str) -> Iterator[Row]:
    pretrained = language_models.load_pretrained(name)
    model, params = pretrained.model, pretrained.params
    prompts = pretrained.encode_passages(language_models.load_reviews(), 96, PROMPT_LENGTH)
    calibration, held_out = np.split(prompts, [64])
    for label, top_k in [("greedy", 1), (f"top-{TOP_K} sampling", TOP_K)]:
        decode = functools.partial(
            language_models.decode_tokens,
            model,
            step_count=STEP_COUNT,
            top_k=top_k,
            temperature=TEMPERATURE,
        )
        rule = lutjax.PruneHead()
        batches = calibration.reshape(-1, 32, PROMPT_LENGTH)
        apply, state = calibrate_rule(
            f"{name}, {label}", rule, decode, params, prompts[:1], batches
        )
        is_equal = apply(state, held_out) == jax.jit(decode)(params, held_out)
        print(f"equal tokens after {len(held_out)} held-out prompts: {np.mean(is_equal):.2%}\n")
        implementations = {
            "JAX": build_jax_setups(jax.jit(decode), params),
            "lutjax": build_jax_setups(apply, state),
        }
        if name == language_models.DISTILGPT2:
            weights = jax.tree.map(lambda array: to_torch(np.array(array)), params["params"])
            run_torch = functools.partial(_decode_in_torch, model, weights, top_k)
            implementations["PyTorch"] = [build_torch_setup("eager", run_torch)]
        # PyTorch draws other random numbers.
        approximate = ("lutjax", *["PyTorch"] * (top_k > 1))
        inputs = list(held_out[:, None])
        yield Row(
            f"{STEP_COUNT} tokens, {label}", inputs, implementations, approximate_names=approximate
        )


@torch.inference_mode()
def _decode_in_torch(
    model: language_models.Decoder, weights: Any, top_k: int, prompt: torch.Tensor
) -> torch.Tensor:
    """Is `decode_tokens` for GPT-2 and one prompt."""

    def apply_dense(layer: Any, x: torch.Tensor) -> torch.Tensor:
        return torch.addmm(layer["bias"], x, layer["kernel"])

    def apply_norm(layer: Any, x: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x, [model.width], layer["scale"], layer["bias"])

    shape = model.layer_count, 2, model.head_count, PROMPT_LENGTH + STEP_COUNT
    caches = torch.zeros(*shape, model.width // model.head_count, device=prompt.device)
    tokens, outputs = prompt[0], []
    for start, stop in itertools.pairwise([0, *range(PROMPT_LENGTH, PROMPT_LENGTH + STEP_COUNT)]):
        x = weights["wte"]["embedding"][tokens] + weights["wpe"]["embedding"][start:stop]
        for index, cache in enumerate(caches):
            block = weights[f"h_{index}"]
            qkv = apply_dense(block["c_attn"], apply_norm(block["ln_1"], x))
            qkv = qkv.view(len(x), 3, model.head_count, -1).permute(1, 2, 0, 3)
            cache[:, :, start:stop] = qkv[1:]
            keys, values = cache[:, None, :, :stop]
            attended = F.scaled_dot_product_attention(qkv[:1], keys, values, is_causal=not start)
            x = x + apply_dense(block["attn_c_proj"], attended[0].transpose(0, 1).flatten(1))
            expanded = apply_dense(block["c_fc"], apply_norm(block["ln_2"], x))
            x = x + apply_dense(block["mlp_c_proj"], F.gelu(expanded, approximate="tanh"))
        logits = F.linear(apply_norm(weights["ln_f"], x[-1]), weights["wte"]["embedding"])
        top_logits, top_ids = logits.topk(top_k)
        outputs.append(
            tokens := top_ids[torch.multinomial((top_logits / TEMPERATURE).softmax(0), 1)]
        )
    return torch.stack(outputs, 1)
