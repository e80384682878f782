"""`mlx_modops.checkpoint` changes the memory that a step takes, and nothing else."""

import copy
from functools import partial

import mlx.core as mx
import mlx.nn
import pytest
from mlx.utils import tree_flatten, tree_map

import mlx_modops
from mlx_modops import checkpoint, functional, nn
from mlx_modops._core.kernel_mode import get_kernel_mode
from mlx_modops._ops._shared.records import normal
from tests.oracle import assert_close

INPUT = mx.array(normal(6, 4))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.SiLU(), nn.Dropout())
        self.attention = nn.MultiheadAttention(4, 1, dropout=0.3)
        self.stock = mlx.nn.Sequential(mlx.nn.Linear(4, 4), mlx.nn.Dropout(), mlx.nn.BatchNorm(4))
        self.gains = [mx.array(1.5)]
        self.register_buffer("call_count", mx.array(0.0))

    def forward(self, input):
        self.call_count += 1
        hidden = self.body(input) * self.gains[0]
        return self.stock(hidden + self.attention(hidden, hidden, hidden)[0]) * self.call_count


def skip_checkpoint(function):
    return function


# Each takes `checkpoint` or `skip_checkpoint`, and a block.
USES = {
    "module": lambda wrap, block, x: wrap(block)(x),
    "twice": lambda wrap, block, x: wrap(block)(wrap(block)(x)),
    "nested": lambda wrap, block, x: wrap(lambda x: block(wrap(block)(x)))(x),
    "method": lambda wrap, block, x: wrap(block.forward)(input=x),
    "argument": lambda wrap, block, x: wrap(lambda m, x, n: m(x) * n)(block, x, 2),
    "closure": lambda wrap, block, x: wrap(lambda y: block(y) + x)(x),
    "parameter read first": lambda wrap, block, x: wrap(
        lambda x: x @ block.body[0].weight + x @ block.stock.layers[0].weight + block(x)
    )(x),
    "closure over an array": lambda wrap, block, x: wrap(lambda: block.gains[0] * x)(),
    "closure over a stock layer": lambda wrap, block, x: wrap(lambda x: block.stock.layers[0](x))(
        x
    ),
}


def run_steps(use, wrap, block, is_compiled):
    def loss(parameters, input):
        return mx.sin(use(wrap, block.update(parameters), input)).sum()

    def step(input):
        return mx.value_and_grad(loss, (0, 1))(block.trainable_parameters(), input)

    def step_and_restore(input):
        parameters = block.trainable_parameters()
        result = step(input)
        block.update(parameters)
        return result

    state = [block.state, mx.random.state]
    function = mx.compile(step_and_restore, state, state) if is_compiled else step_and_restore
    mx.random.seed(0)
    return [function(INPUT), function(INPUT), block.parameters(), mx.random.normal((2,))]


def assert_trees_close(actual, expected):
    scale = max(mx.abs(leaf).max().item() for _, leaf in tree_flatten(expected))
    tree_map(lambda a, b: assert_close(a + scale, b + scale, 1e-4), actual, expected)


@pytest.mark.parametrize("use", USES)
def test_steps_match_those_without_a_checkpoint(use, path):
    mx.random.seed(0)
    block = Block()
    expected = run_steps(USES[use], skip_checkpoint, copy.deepcopy(block), False)
    assert_trees_close(run_steps(USES[use], checkpoint, block, False), expected)


@pytest.mark.parametrize("use", ["twice", "nested"])
def test_compiled_steps_match_too(use):
    mx.random.seed(0)
    block = Block()
    expected = run_steps(USES[use], skip_checkpoint, copy.deepcopy(block), False)
    assert_trees_close(run_steps(USES[use], checkpoint, block, True), expected)


def test_the_gradient_uses_the_forward_mask_and_each_call_has_its_own():
    mx.random.seed(0)
    layer, ones = checkpoint(nn.Dropout(0.5)), mx.ones(64)
    (first, second), gradients = mx.vjp(lambda *xs: [*map(layer, xs)], [ones] * 2, [ones] * 2)
    assert [each.tolist() for each in gradients] == [first.tolist(), second.tolist()]
    assert first.tolist() != second.tolist()


@pytest.mark.parametrize("use", ["module", "closure"])
def test_intermediate_arrays_are_not_stored(use):
    def create_block():
        return nn.Sequential(*(layer for _ in range(8) for layer in (nn.LayerNorm(64), nn.Tanh())))

    model, input = nn.ModuleList(create_block() for _ in range(8)), mx.array(normal(1024, 64))

    def measure_peak(wrap):
        def loss():
            hidden = input
            for block in model:
                hidden = wrap(block if use == "module" else lambda x, f=block: f(x))(hidden)
            return hidden.sum()

        mx.eval(mlx.nn.value_and_grad(model, loss)())
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(mlx.nn.value_and_grad(model, loss)())
        return mx.get_peak_memory() - before

    # A GPU frees buffers only as command buffers finish, which depends on timing.
    with mx.stream(mx.cpu), mlx_modops.use_kernels("off"):
        assert measure_peak(checkpoint) < 0.6 * measure_peak(skip_checkpoint)


def test_results_and_assigned_attributes_keep_their_structure_and_gradients():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self._outputs = nn.Embedding(3, 4, max_norm=1), []
            self.head = nn.Linear(4, 3, bias=False)
            self.head.weight = self.table.weight

        def route(self, ids, input):
            hidden = self.table(ids) * input
            self._outputs.append(mx.square(hidden))
            self._penalty = mx.abs(hidden).sum()
            return {"constant": mx.stop_gradient(hidden), "rest": (ids + 1, None, hidden)}

    def compute_gradients(wrap, model):
        def loss(input):
            result = wrap(model.route)(mx.array([0, 2, 1, 0, 0, 1]), input)
            assert result["rest"][1] is None
            logits = model.head(result["rest"][2] * result["constant"])
            total = logits.sum() + model._penalty + model._outputs.pop().sum()
            model._penalty = None
            return total

        return (
            mlx.nn.value_and_grad(model, loss)(INPUT),
            model.parameters(),
            mx.array(len(model._outputs)),
        )

    model = Router()
    expected = compute_gradients(skip_checkpoint, copy.deepcopy(model))
    assert_trees_close(compute_gradients(checkpoint, model), expected)


def test_statistics_that_are_arguments_are_updated():
    def update(wrap):
        statistics = [mx.zeros(4), mx.ones(4)]
        normalize = wrap(wrap(partial(functional.batch_norm, training=True)))
        mx.grad(lambda input: normalize(input, *statistics).sum())(INPUT)
        return statistics

    assert_trees_close(update(checkpoint), update(skip_checkpoint))


@pytest.mark.parametrize("transform", ["jvp", "grad of vmap", "grad of grad"])
def test_other_transforms_see_the_same_function(transform):
    def drop(key, input):
        mx.random.state[0][...] = key
        return mx.sin(functional.dropout(input))

    def apply(wrap):
        key = mx.random.key(0)
        function = partial(wrap(drop), key)
        if transform == "jvp":
            return mx.jvp(function, [INPUT], [INPUT])
        if transform == "grad of grad":
            return mx.grad(lambda x: mx.grad(lambda x: function(x).sum())(x).sum())(INPUT)
        gradient = mx.grad(lambda x: mx.vmap(wrap(drop))(mx.random.split(key, 6), x).sum())(INPUT)
        mx.random.seed(0)
        return gradient

    assert_trees_close(apply(checkpoint), apply(skip_checkpoint))


def test_the_second_run_has_the_mode_and_the_kernel_choice_of_the_first():
    layer, modes = nn.Dropout(), []

    def function(input):
        modes.append((layer(input) is input, get_kernel_mode()))
        return layer(input)

    def loss(input):
        with mlx_modops.use_kernels("off"):
            output = checkpoint(function)(input)
        layer.eval()
        return output.sum()

    mx.grad(loss)(INPUT)
    assert (modes, layer.training) == ([(False, "off")] * 2, False)


def test_a_checkpointed_model_exports(tmp_path):
    model, file_path = (
        nn.Sequential(nn.Linear(4, 2), nn.Dropout()).eval(),
        str(tmp_path / "f.mlxfn"),
    )
    mx.eval(model.parameters())
    mx.export_function(file_path, mlx_modops.exportable(checkpoint(model)), INPUT)
    assert_close(mx.import_function(file_path)(INPUT)[0], model(INPUT))


def test_a_use_that_would_lose_a_gradient_raises_and_leaves_the_model_unchanged():
    with pytest.raises(TypeError, match="module_or_function must be callable, got int"):
        checkpoint(1)

    layer = nn.Linear(4, 1)
    weight = layer.weight
    with pytest.raises(TypeError, match=r"the result must be a tree of arrays.*got slice"):
        mx.grad(checkpoint(lambda input: slice(layer(input))))(INPUT)
    assert layer.weight is weight

    with pytest.raises(ValueError, match="changed a list or dict among its arguments"):
        mx.grad(lambda input: checkpoint(list.append)([], input))(INPUT)

    def loss(scale):
        return checkpoint(lambda input: mx.sin(scale * input))(scale).sum()

    with pytest.raises(ValueError, match="a second derivative needs"):
        mx.grad(mx.grad(loss))(mx.array(2.0))


def test_a_checkpoint_does_not_hide_its_module():
    model = nn.Module()
    model.layer = nn.Linear(4, 1)
    for value in (checkpoint(model.layer), [checkpoint(model.layer)]):
        with pytest.raises(TypeError, match="would not be trained or saved as 'layer'"):
            model.layer = value
    with pytest.raises(TypeError, match="Sequential: the parameters of checkpoint"):
        nn.Sequential(checkpoint(model.layer))

    model.function = checkpoint(model.layer)
    duplicate = copy.deepcopy(model).apply(mx.zeros_like)
    assert (duplicate.function(INPUT).any().item(), model.function(INPUT).any().item()) == (0, 1)
