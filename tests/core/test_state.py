"""Random state, running statistics and renormalized tables under MLX's transforms."""

import copy
import io
from functools import partial

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten

import mlx_modops
from mlx_modops import functional, nhwc, nn
from mlx_modops._core.state import transforms as _transforms
from mlx_modops._ops._shared.records import normal
from tests.oracle import assert_close

ONES = mx.ones((4, 16, 16))
IMAGES = mx.array(normal(3, 2, 2, 2)) + 1
RANDOM = dict(inputs=mx.random.state, outputs=mx.random.state)


CONTEXT = mx.ones((4, 16, 16))


def attend(input):
    return functional.scaled_dot_product_attention(CONTEXT, CONTEXT, input, dropout_p=0.5)


def attend_in_layer(input):
    return ATTENTION(CONTEXT, CONTEXT, input)[0]


ATTENTION = nn.MultiheadAttention(16, 2, dropout=0.5, bias=False)
# Each is linear in its input.
RANDOM_OPS = {
    "dropout": functional.dropout,
    "Dropout": nn.Dropout(),
    "Dropout1d": nn.Dropout1d(),
    "nhwc.Dropout2d": nhwc.nn.Dropout2d(),
    "attention": attend,
    "MultiheadAttention": attend_in_layer,
    "stochastic depth": lambda input: input * functional.dropout(mx.ones((4, 16, 1))),
}


@pytest.fixture(params=RANDOM_OPS)
def random_op(request):
    mx.random.seed(0)
    return RANDOM_OPS[request.param]


class FunctionalNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", mx.zeros(2))
        self.register_buffer("running_var", mx.ones(2))

    def forward(self, input):
        return functional.batch_norm(input, self.running_mean, self.running_var, training=True)


def create_accelerated_norm():
    layer = mlx.nn.BatchNorm(2)
    mlx_modops.accelerate(layer)
    return layer


NORMS = {
    "BatchNorm2d": partial(nn.BatchNorm2d, 2),
    "cumulative": partial(nn.BatchNorm2d, 2, momentum=None),
    "InstanceNorm2d": partial(nn.InstanceNorm2d, 2, track_running_stats=True),
    "nhwc.BatchNorm": partial(nhwc.nn.BatchNorm, 2),
    "functional": FunctionalNorm,
    "accelerated": create_accelerated_norm,
}


@pytest.fixture(params=NORMS)
def norm(request):
    return NORMS[request.param]()


def get_values(model):
    return {name: array.tolist() for name, array in tree_flatten(model.parameters())}


def assert_same_values(model, expected):
    for name, array in tree_flatten(model.parameters()):
        assert_close(array, np.array(get_values(expected)[name], np.float32), what=name)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_mlxs_checkpoint_of_a_random_op_raises(random_op, is_compiled):
    gradient = mx.grad(mx.checkpoint(lambda input: random_op(input).sum()))
    gradient = mx.compile(gradient, **RANDOM) if is_compiled else gradient
    for _ in range(2):
        with pytest.raises(ValueError, match=r"Use mlx_modops\.checkpoint"):
            gradient(ONES)
    assert random_op(ONES).any()


def test_an_explicit_key_covers_only_its_own_checkpoint():
    def drop_with_key(key, input):
        mx.random.state[0][...] = key
        return functional.dropout(input)

    def loss(input):
        hidden = mlx.nn.utils.checkpoint(nn.Dropout())(input)
        return mx.checkpoint(drop_with_key)(mx.random.key(0), hidden).sum()

    with pytest.raises(ValueError, match=r"Dropout: .*Use mlx_modops\.checkpoint"):
        mx.grad(loss)(ONES)


@pytest.mark.parametrize(
    "transform",
    [
        mx.compile,
        partial(mx.compile, inputs=mx.random.state),
        partial(mx.compile, outputs=mx.random.state),
        lambda function: mx.compile(mx.grad(lambda input: function(input).sum())),
        lambda function: lambda input: mx.vmap(function)(input[None]),
        lambda function: mx.compile(mlx_modops.checkpoint(function)),
    ],
    ids=["compile", "inputs only", "outputs only", "compiled grad", "vmap", "checkpoint"],
)
def test_a_mask_that_would_repeat_raises(random_op, transform):
    mx.eval(mx.grad(lambda input: random_op(input).sum())(ONES))
    function = transform(random_op)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"same random mask\. Pass mx\.random\.state"):
            function(ONES)
    assert not mx.array_equal(random_op(ONES), random_op(ONES))


@pytest.mark.parametrize("outer", ["compile", "grad"])
def test_vmap_inside_another_transform_raises(outer):
    def loss(input):
        for _ in range(3):  # after which a gradient trace no longer searches the graph
            input = functional.dropout(functional.dropout(input))
        return mx.vmap(functional.dropout)(input).sum()

    with pytest.raises(ValueError, match=r"Under mx\.vmap, map a key"):
        (mx.compile(loss, **RANDOM) if outer == "compile" else mx.grad(loss))(ONES)


def test_captured_state_and_mapped_keys_give_independent_masks(random_op):
    step = mx.compile(random_op, **RANDOM)
    assert not mx.array_equal(step(ONES), step(ONES))

    def sample(key, input):
        mx.random.state[0][...] = key
        return random_op(input)

    keys = mx.random.split(mx.random.key(0))
    first, second = mx.vmap(sample)(keys, mx.stack([ONES, ONES]))
    assert_close(second, sample(keys[1], ONES))
    assert not mx.array_equal(first, second)


@pytest.mark.parametrize("misuse", ["no random state", "inputs only", "mx.checkpoint", "no norm"])
def test_an_error_in_a_compiled_step_leaves_the_model_and_the_optimizer_usable(misuse):
    model = mlx.nn.Sequential(mlx.nn.Linear(2, 2), nn.Dropout())
    norm, optimizer = nn.BatchNorm2d(2, affine=False), mlx.optimizers.Adam(0.1)
    optimizer.init(model.trainable_parameters())
    block = mlx.nn.utils.checkpoint(model) if misuse == "mx.checkpoint" else model
    state = [model.state, optimizer.state, norm.state, mx.random.state]

    def train(block, input):
        loss, gradients = mlx.nn.value_and_grad(model, lambda: block(norm(input)).sum())()
        if misuse != "inputs only":
            optimizer.update(model, gradients)
        return loss

    captured = {"no random state": state[:3], "no norm": [*state[:2], state[3]]}.get(misuse, state)
    outputs = None if misuse == "inputs only" else captured
    step = partial(train, block) if outputs else lambda input: model(norm(input))
    with pytest.raises(ValueError, match=r"mx\.compile|mlx_modops\.checkpoint"):
        mx.compile(step, inputs=captured, outputs=outputs)(IMAGES)
    loss = mx.compile(partial(train, model), inputs=state, outputs=state)(IMAGES)
    mx.eval(state)
    assert mx.isfinite(loss)


@pytest.mark.parametrize("create_layer", [NORMS["BatchNorm2d"], nn.Dropout])
def test_the_number_of_graph_searches_does_not_grow_with_the_depth(create_layer, monkeypatch):
    searches, search = [], _transforms._reaches_tracer
    monkeypatch.setattr(_transforms, "_reaches_tracer", lambda *a: searches.append(1) or search(*a))

    def count_searches(depth):
        model = nn.Sequential(nn.Conv2d(2, 2, 1), *(create_layer() for _ in range(depth)))
        step = mlx.nn.value_and_grad(model, lambda: model(IMAGES).sum())
        mx.eval(step())
        searches.clear()
        mx.eval(step())
        return len(searches)

    assert count_searches(2) == count_searches(10) > 0


@pytest.mark.parametrize(
    "transform",
    [
        lambda layer: mx.compile(layer),
        lambda layer: mx.compile(layer, **RANDOM),
        lambda layer: mx.compile(layer, inputs=layer.state),
        lambda layer: mx.compile(layer, outputs=layer.state),
        lambda layer: mx.compile(mx.grad(lambda input: layer(input).sum())),
        lambda layer: lambda input: mx.vmap(layer)(input[None]),
        lambda layer: mx.grad(lambda x: mx.vmap(layer)(functional.dropout(x)[None]).sum()),
    ],
    ids=["compile", "random", "inputs only", "outputs only", "grad", "vmap", "vmap in grad"],
)
def test_a_lost_update_raises_and_leaves_the_norm_unchanged(norm, transform):
    norm(IMAGES)
    expected, function = get_values(norm), transform(norm)
    for _ in range(2):
        with pytest.raises(ValueError, match="running statistics would be lost"):
            function(IMAGES)
    assert get_values(norm) == expected
    assert mx.isfinite(norm(functional.dropout(IMAGES))).all()


@pytest.mark.parametrize("checkpoint", [mlx.nn.utils.checkpoint, mlx_modops.checkpoint])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_checkpointed_norm_is_updated_once(norm, checkpoint, is_compiled):
    expected = copy.deepcopy(norm)
    step = mx.grad(lambda input: mx.sin(checkpoint(norm)(input)).sum())
    step = mx.compile(step, inputs=norm.state, outputs=norm.state) if is_compiled else step
    for input in (IMAGES, 3 * IMAGES):
        assert_close(step(input), mx.grad(lambda input: mx.sin(expected(input)).sum())(input), 1e-4)
    assert_same_values(norm, expected)


def test_an_interrupted_gradient_suppresses_no_later_error():
    model = nn.Sequential(nn.BatchNorm2d(2), nn.BatchNorm2d(2), nn.BatchNorm2d(2))

    def loss(input):
        model(input)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mx.grad(loss)(IMAGES)
    with pytest.raises(ValueError, match="would be lost"):
        mx.compile(model)(IMAGES + 1)


@pytest.mark.parametrize("create_layer", [NORMS["BatchNorm2d"], nn.Dropout])
def test_a_constant_input_suppresses_no_error(create_layer):
    layer, scale = create_layer(), [mx.ones(1)]
    with pytest.raises(ValueError, match=r"mx\.compile"):
        mx.compile(lambda batch: batch["scale"] * layer(IMAGES))({"scale": mx.ones(1)})
    with pytest.raises(ValueError, match=r"mx\.compile"):
        mx.compile(lambda: scale[0] * layer(IMAGES), inputs=scale, outputs=scale)()


def test_a_norm_follows_jvp_and_a_mapped_state():
    layer, expected = nn.BatchNorm2d(2), nn.BatchNorm2d(2)
    expected(IMAGES)
    mx.jvp(layer, [IMAGES], [IMAGES])
    assert_same_values(layer, expected)

    def update(mean, variance, input):
        return functional.batch_norm(input, mean, variance, training=True), mean

    _, means = mx.vmap(update)(mx.zeros((2, 2)), mx.ones((2, 2)), mx.stack([IMAGES, 2 * IMAGES]))
    assert_close(means, mx.stack([expected.running_mean, 2 * expected.running_mean]))


@pytest.mark.parametrize("mode", ["eager", "grad", "compile"])
def test_evaluating_the_output_evaluates_the_statistics(norm, mode):
    step = {
        "eager": norm,
        "grad": mx.value_and_grad(lambda input: norm(input).sum()),
        "compile": mx.compile(norm, inputs=norm.state, outputs=norm.state),
    }[mode]

    def count_pending_ops():
        for _ in range(5):
            mx.eval(step(IMAGES + 1))
        graph = io.StringIO()
        mx.export_to_dot(graph, *(array for _, array in tree_flatten(norm.parameters())))
        return graph.getvalue().count("label")

    assert count_pending_ops() == count_pending_ops() == 0


@pytest.mark.parametrize("root", [nn.Sequential, mlx.nn.Sequential])
def test_running_statistics_stay_in_float32(root, tmp_path):
    layer = nn.BatchNorm1d(1)
    model, batch = root(layer), mx.array([[9.0], [11.0]], mx.bfloat16)
    layer.running_var = mx.array([1.001])
    model.set_dtype(mx.bfloat16)
    assert (layer.weight.dtype, layer.running_var.item()) == (mx.bfloat16, np.float32(1.001))

    file_path = str(tmp_path / "half.safetensors")
    weights = tree_flatten(model.parameters())
    mx.save_safetensors(file_path, {k: v.astype(mx.bfloat16) if v.ndim else v for k, v in weights})
    model.load_weights(file_path)
    for _ in range(100):
        mx.eval(model(batch))
    assert layer.running_mean.item() == pytest.approx(10, abs=1e-3)
    assert model.eval()(batch).dtype == mx.bfloat16
    assert nn.BatchNorm1d(1, dtype=mx.float16).running_mean.dtype == mx.float32


def create_language_model(layers, is_tied):
    class LanguageModel(layers.Module):
        def __init__(self):
            super().__init__()
            self.embedding = layers.Embedding(5, 6, max_norm=1)
            if is_tied:
                self.head = layers.Linear(6, 5, bias=False)
                self.head.weight = self.embedding.weight

        def forward(self, ids):
            table, hidden = self.embedding.weight, self.embedding(ids)
            return self.head(hidden) if is_tied else hidden @ (table + self.embedding.weight).T

    return LanguageModel().eval()


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_output_layer_reads_the_renormalized_table(is_tied, is_compiled):
    torch.manual_seed(0)
    model, reference = create_language_model(nn, is_tied), create_language_model(torch.nn, is_tied)
    model.embedding.update({"weight": mx.array(reference.embedding.weight.detach().numpy())})
    step = mx.compile(model, inputs=model.state, outputs=model.state) if is_compiled else model
    for ids in ([0, 3], [1, 0]):
        assert_close(step(mx.array(ids)), reference(torch.tensor(ids)))


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("has_inputs", [False, True])
def test_a_shared_table_requires_captured_state(is_tied, has_inputs):
    model, ids = create_language_model(nn, is_tied), mx.array([0, 3])
    expected, inputs = get_values(model), model.state if has_inputs else None
    function = mx.compile(model, inputs=inputs)
    for _ in range(2):
        with pytest.raises(ValueError, match="Embedding: the update of weight by max_norm"):
            function(ids)
    assert get_values(model) == expected
    assert_close(mx.compile(lambda x: x * model.embedding.weight)(1), model.embedding.weight)


def test_an_unshared_table_needs_no_state_for_inference():
    layer, ids = nn.Embedding(5, 6, max_norm=1).eval(), mx.array([0, 3])
    expected = get_values(layer)
    reads_dtype = mx.compile(lambda ids: layer(ids).astype(layer.weight.dtype))
    captures_inputs = mx.compile(layer, inputs=layer.state)
    for function in (mx.compile(layer), captures_inputs, reads_dtype, mx.vmap(layer)):
        assert_close(mx.linalg.norm(function(ids), axis=-1), mx.ones(2))
    assert get_values(layer) == expected
    with pytest.raises(ValueError, match="would be lost"):
        mx.compile(layer.train())(ids[:1])
