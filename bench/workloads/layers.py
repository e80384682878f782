"""Builds workloads of norms, embedding, losses, attention, linear and elementwise ops."""

import math
from copy import copy
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn
import torch

from bench.definitions import PYTORCH
from bench.workloads.base import MlxOp, Shape, Workload, bind_layer, bind_op, format_label
from mlx_modops import nhwc, nn
from mlx_modops._ops._shared.records import make_functional

_AFFINE = ("weight", "bias")
# `layout_free` for arrays of tokens.
_ALL_ARRAYS = (0, 1, 2, 3, -1)


def build_batch_norm(
    model: str, shape: Shape, dtype: str = "float32", training: bool = True
) -> Workload:
    names = *_AFFINE, "running_mean", "running_var"
    stock = make_functional(mlx.nn.BatchNorm(shape[1]).train(training), *names)

    def call(library: Any, input: Any, weight: Any, bias: Any, *running: Any) -> Any:
        """MLX gets copies of the running statistics, or their lazy updates would accumulate."""
        running = running if library is PYTORCH else tuple(map(copy, running))
        return library.batch_norm(input, *running, weight, bias, training)

    def build_layer() -> MlxOp:
        layer = getattr(nn, f"BatchNorm{len(shape) - 2}d")(shape[1]).train(training)
        layer.num_batches_tracked = None
        return make_functional(layer, *names)

    def call_stock_as_4d(input: mx.array, *others: mx.array) -> mx.array:
        return stock(input.flatten(1, 2), *others).reshape(input.shape)

    def add_statistics(input: Any, weight: Any, bias: Any) -> list[torch.Tensor]:
        return [input, weight, bias, torch.zeros_like(bias), torch.ones_like(weight)]

    name = format_label(model, shape, "batch" if training else "frozen batch")
    inputs, access_counts = [(shape, 1.0), *[(shape[1:2], 1.0)] * 2], (3, 1, 1, 1, 1)
    ops = call, call_stock_as_4d if len(shape) > 4 else stock, build_layer
    return Workload("norms", name, dtype, inputs, *ops, access_counts, prepare=add_statistics)


def build_norm(
    model: str, kind: str, shape: Shape, dtype: str = "float32", groups: int = 1
) -> Workload:
    """`kind` is "instance", "group" or "layer"."""
    channels, layout_free = (shape[-1], (0, -1)) if kind == "layer" else (shape[1], ())
    calls = {
        "instance": lambda library, x, w, b: library.instance_norm(x, weight=w, bias=b),
        "group": lambda library, x, w, b: library.group_norm(x, groups, w, b),
        "layer": lambda library, x, w, b: library.layer_norm(x, shape[-1:], w, b),
    }
    if kind == "instance":
        stock = make_functional(mlx.nn.InstanceNorm(channels, affine=True), *_AFFINE)
        class_name = f"InstanceNorm{len(shape) - 2}d"
        layer = bind_layer(class_name, *_AFFINE, num_features=channels, affine=True)
    elif kind == "group":
        module = mlx.nn.GroupNorm(groups, channels, pytorch_compatible=True)
        stock = make_functional(module, *_AFFINE)
        layer = bind_layer("GroupNorm", *_AFFINE, num_groups=groups, num_channels=channels)
    else:
        stock = partial(mx.fast.layer_norm, eps=1e-5)
        layer = bind_layer("LayerNorm", *_AFFINE, normalized_shape=channels)
    name = format_label(model, shape, f"{groups} groups" if kind == "group" else kind)
    inputs = [(shape, 1.0), *[((channels,), 1.0)] * 2]
    ops, access_counts = (calls[kind], stock, layer), (3, 1, 1)
    return Workload("norms", name, dtype, inputs, *ops, access_counts, layout_free)


def build_embedding(
    model: str, table: Shape, id_count: int, dtype: str = "float32", zipf: bool = False
) -> Workload:
    """With `zipf`, an id's frequency is 1 / its rank, and ranks are shuffled."""

    def add_ids(weight: torch.Tensor) -> list[torch.Tensor]:
        ranks = torch.randperm(table[0], device=weight.device) + 1.0
        return [weight, torch.multinomial(ranks**-zipf, id_count, replacement=True)]

    def build_layer() -> MlxOp:
        lookup = make_functional(nn.Embedding(1, table[1]), "weight")
        return lambda weight, ids: lookup(ids, weight)

    name = format_label(model, table, f"{id_count} {'Zipf' if zipf else 'uniform'} ids")
    ops = lambda library, w, ids: library.embedding(ids, w), lambda w, ids: w[ids], build_layer
    return Workload("embedding", name, dtype, [(table, 1.0)], *ops, prepare=add_ids)


def build_loss(
    model: str, shape: Shape, dtype: str = "float32", op: str = "cross_entropy", **options: Any
) -> Workload:
    def add_targets(logits: torch.Tensor) -> list[torch.Tensor]:
        return [logits, torch.randint(shape[1], (shape[0], *shape[2:]), device=logits.device)]

    name = format_label(model, shape, "smoothed" * bool(options), op * (op == "nll_loss"))
    stock = partial(getattr(mlx.nn.losses, op), **options, reduction="mean")
    layer = bind_layer("NLLLoss" if op == "nll_loss" else "CrossEntropyLoss", **options)
    ops = bind_op(op, **options), stock, layer
    fields: Any = dict(access_counts=(3, 2), layout_free=(1,), prepare=add_targets)
    return Workload("cross entropy", name, dtype, [(shape, 2.0)], *ops, **fields)


def build_attention(
    model: str,
    shape: Shape,
    dtype: str = "float32",
    keys: int | None = None,
    key_heads: int | None = None,
    causal: bool = False,
    padded: bool = False,
) -> Workload:
    """With `padded`, a boolean mask hides up to half of each sample's keys."""
    batch, heads, queries, size = shape
    key_shape = (batch, key_heads or heads, keys or queries, size)

    def add_mask(*arrays: torch.Tensor) -> list[torch.Tensor]:
        lengths = torch.randint(key_shape[2] // 2, key_shape[2] + 1, (batch, 1, 1, 1))
        return [*arrays, (torch.arange(key_shape[2]) < lengths).to(arrays[0].device)]

    def stock(query: mx.array, key: mx.array, value: mx.array, mask: Any = None) -> mx.array:
        return mx.fast.scaled_dot_product_attention(
            query, key, value, scale=1 / math.sqrt(size), mask="causal" if causal else mask
        )

    details = [f"{keys} keys" * bool(keys), f"{key_heads} key heads" * bool(key_heads)]
    name = format_label(model, shape, *details, "causal" * causal, "padded" * padded)
    family = f"attention, {'float32' if dtype == 'float32' else 'half precision'}"
    call = bind_op("scaled_dot_product_attention", is_causal=causal, enable_gqa=bool(key_heads))
    inputs = [(shape, 1.0), *[(key_shape, 1.0)] * 2]
    fields: Any = dict(layout_free=_ALL_ARRAYS, prepare=add_mask if padded else None)
    return Workload(family, name, dtype, inputs, call, stock, **fields)


def build_activation(model: str, op: str, shape: Shape, dtype: str = "float32") -> Workload:
    layer = bind_layer(next(each for each in nn.__all__ if each.lower() == op.replace("_", "")))
    name, ops = format_label(model, shape, op), (bind_op(op), getattr(mlx.nn, op), layer)
    access_counts, layout_free = (3,), _ALL_ARRAYS if len(shape) < 4 else ()
    return Workload("activations", name, dtype, [(shape, 2.0)], *ops, access_counts, layout_free)


def build_dropout(model: str, op: str, shape: Shape, dtype: str) -> Workload:
    """`p` is too small to drop anything, so that results can be compared. It changes no cost."""
    class_name, p = op.capitalize(), 1e-9
    ops = bind_op(op, p=p), getattr(mlx.nn, class_name)(p), bind_layer(class_name, p=p)
    return Workload("dropout", format_label(model, shape, op), dtype, [(shape, 1.0)], *ops)


def build_binary_op(model: str, op: str, shape: Shape, dtype: str) -> Workload:
    """`add`, `mul`, or `cat` along the channels."""

    def call_cat(library: Any, *pair: Any) -> Any:
        return library.cat(pair, -1 if library is nhwc.functional else 1)

    stock: Any = dict(add=mx.add, mul=mx.multiply, cat=lambda *xs: mx.concatenate([*xs], -1))[op]
    name, call = format_label(model, shape, op), call_cat if op == "cat" else bind_op(op)
    return Workload("binary ops", name, dtype, [(shape, 1.0)] * 2, call, stock)


def build_linear(model: str, shape: Shape, outputs: int, dtype: str) -> Workload:
    name = format_label(model, shape, f"{outputs} out")
    inputs = [(shape, 1.0), ((outputs, shape[1]), shape[1] ** -0.5), ((outputs,), 1.0)]
    stock = make_functional(mlx.nn.Linear(shape[1], outputs), *_AFFINE)
    layer = bind_layer("Linear", *_AFFINE, in_features=shape[1], out_features=outputs)
    return Workload("linear", name, dtype, inputs, bind_op("linear"), stock, layer)
