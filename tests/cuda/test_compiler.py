"""Models that are optimized on this host, compiled by XLA's CUDA compiler without a GPU."""

import functools
import importlib.util
import mmap
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from jax.experimental import topologies

import lutjax
from lutjax.codegen.cuda import ptx
from tests.support import cuda
from tests.support.common import draw_ids, draw_normal
from tests.support.devices import CASES

pytestmark = pytest.mark.cuda_compiler
CARDS = "NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3"
HEAD_KERNELS = {"CodeProductKernel", "CutoffKernel", "RescoringKernel"}
KERNELS = {
    "lookup": {"LookupConvKernel", "LookupPoolKernel"},
    "strides": {"DepthwiseKernel"},
    "head": {"RescoringKernel"},
    "calibrated head": HEAD_KERNELS,
    "zeros": set(),
    "calibrated zeros": set(),
}


@functools.cache
def get_device(card):
    """Returns a device that only compiles. The plugin holds descriptions of cards, as text."""
    directory = importlib.util.find_spec("jax_plugins.xla_cuda13").submodule_search_locations[0]
    with Path(directory, "xla_cuda_plugin.so").open("rb") as file:
        library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    name_field = f'device_description_str: "{card}"'.encode()
    stop = library.find(name_field) + len(name_field)
    config = library[library.rfind(b"gpu_device_info {", 0, stop) : stop].decode()
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]


def compile_for_card(function, *arguments, card=CARDS[0]):
    """Returns the optimized HLO, after checking that it never waits for the host."""
    sharding = jax.sharding.SingleDeviceSharding(get_device(card))
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    text = jax.jit(function).lower(*types).compile().as_text()
    assert " conditional(" not in text and "callback" not in text
    assert all("known_trip_count" in line for line in text.splitlines() if " while(" in line)
    return text


@pytest.fixture(autouse=True)
def assemble_every_kernel(monkeypatch):
    compile_kernel = ptx.compile_kernel

    def compile_and_assemble(*arguments):
        compiled = compile_kernel(*arguments)
        cuda.assert_assembles_without_spills(compiled.ptx)
        return compiled

    monkeypatch.setattr(ptx, "compile_kernel", compile_and_assemble)


def list_kernels(text):
    return set(re.findall(r"\.entry lutjax_([A-Za-z]+)_", text))


def test_ptxas_is_installed():
    assert cuda.PTXAS  # the tests of each kernel then assemble it


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", CASES)
def test_method_compiles_with_its_kernels(name, card):
    apply, state = CASES[name].optimize()
    assert list_kernels(compile_for_card(apply, state, CASES[name].x, card=card)) == KERNELS[name]


@pytest.mark.parametrize("name", ["lookup", "strides", "calibrated head"])
def test_loaded_model_compiles_with_its_kernels(name, tmp_path):
    case = CASES[name]
    lutjax.save(tmp_path / "model", *case.optimize())
    apply, state = lutjax.load(tmp_path / "model", case.fn)
    assert list_kernels(compile_for_card(apply, state, case.x)) == KERNELS[name]


@pytest.mark.parametrize("name", CASES)
def test_method_never_waits_for_the_host_without_kernels(name, monkeypatch):
    apply, state = CASES[name].optimize()
    monkeypatch.setenv("LUTJAX_DISABLE_KERNELS", "1")
    jax.clear_caches()
    assert not list_kernels(compile_for_card(apply, state, CASES[name].x))
    jax.clear_caches()


def test_embedding_bag_has_its_kernel():
    model, ids = nn.Sequential([nn.Embed(5000, 64), lambda x: x.mean(1)]), draw_ids(8, 100)
    params = model.init(jax.random.key(0), ids)
    apply, state = lutjax.optimize(model, params, ids, rules=[lutjax.Lookup(force=True)])
    assert list_kernels(compile_for_card(apply, state, ids)) == {"LookupPoolKernel"}


@pytest.mark.parametrize(
    ("shape", "size", "stride", "dtype"),
    [
        ((64, 112, 112, 96), 3, 2, jnp.float32),
        ((64, 56, 56, 96), 7, 1, jnp.float32),
        ((64, 57, 57, 96), 7, 1, jnp.bfloat16),
        ((64, 56, 56, 96), 5, 2, jnp.float16),
        ((16, 56, 56, 128), 31, 1, jnp.float32),
        ((32, 1499, 512), 31, 1, jnp.float32),
        ((32, 1500, 510), 63, 1, jnp.float32),
        ((4, 32, 32, 32, 64), 3, 2, jnp.float32),
        ((4, 32, 32, 32, 64), 7, 1, jnp.float32),
    ],
)
def test_depthwise_training_needs_no_convolution_of_cudnn(shape, size, stride, dtype):
    channels, x = shape[-1], jax.ShapeDtypeStruct(shape, dtype)
    options = {"feature_group_count": channels, "param_dtype": dtype}
    model = nn.Conv(channels, (size,) * (len(shape) - 2), stride, **options)
    compute_gradients = jax.grad(lambda *a: jnp.square(model.apply(*a)).sum(), (0, 1))
    step = lutjax.split_strides(compute_gradients, force=True)
    text = compile_for_card(step, jax.eval_shape(model.init, jax.random.key(0), x), x)
    assert list_kernels(text) == {"DepthwiseKernel", "DepthwiseGradientKernel"}
    assert "__cudnn$conv" not in text and " convolution(" not in text


@pytest.mark.parametrize(
    ("form", "call"), [("flipped", "convBackwardInput"), ("merged", "convForward"), ("scatter", "")]
)
def test_dense_phases_are_one_call_of_a_library(form, call):
    convolve = functools.partial(lutjax.ops.conv_transpose, strides=2, form=form)
    text = compile_for_card(convolve, draw_normal(4, 16, 16, 64), draw_normal(4, 4, 64, 32))
    assert re.findall(r'custom_call_target="__cudnn\$(\w+)"', text) == [call] * bool(call)
    assert not re.search(r" pad\(.*padding=\S*\d_-?\d+_[1-9]", text)


def test_mobile_block_keeps_its_dtype_and_leaves_only_dense_layers_to_libraries():
    options = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    depthwise = nn.Conv(96, (3, 3), feature_group_count=96, **options)
    layers = nn.Conv(96, (3, 3), **options), nn.relu6, depthwise, nn.relu6
    model, x = nn.Sequential(layers), jnp.asarray(draw_normal(2, 28, 28, 16), jnp.bfloat16)
    rules = [lutjax.SplitStrides(force=True)]
    apply, state = lutjax.optimize(model, model.init(jax.random.key(0), x), x, rules=rules)
    for batch in x, x[:1]:
        text = compile_for_card(apply, state, batch)
        assert list_kernels(text) == {"DepthwiseKernel"}
        assert re.findall(r"= \(?(\w+)\[.*(?:__cudnn\$conv| convolution\()", text) == ["bf16"]
