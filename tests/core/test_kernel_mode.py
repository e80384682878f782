"""The scope of `use_kernels`: the process for a bare call, and the context for a `with` block."""

import asyncio
import contextvars
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import mlx.core as mx
import pytest

from mlx_modops import functional, use_kernels
from mlx_modops._core import kernel_mode, plans
from mlx_modops._core.autodiff import Differentiable
from mlx_modops._core.kernel_mode import get_kernel_mode

TIMEOUT_SECONDS = 60


@pytest.fixture(autouse=True)
def default_mode():
    original = get_kernel_mode()
    use_kernels("auto")
    yield
    use_kernels(original)


def run_in_thread(function, *arguments):
    """In an empty context, as free-threaded builds give a new thread a copy of its creator's."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.Context().run, function, *arguments).result()


def get_default_mode():
    return run_in_thread(get_kernel_mode)


@contextmanager
def enter_indirectly(mode):
    with ExitStack() as stack:
        yield stack.enter_context(use_kernels(mode))


@contextmanager
def enter_directly(mode):
    with use_kernels(mode):
        yield


parametrize_entry = pytest.mark.parametrize("enter", [enter_directly, enter_indirectly])


def test_a_bare_call_sets_the_default_of_every_thread():
    use_kernels("off")
    assert get_default_mode() == "off"
    retained = run_in_thread(use_kernels, "require")
    assert get_kernel_mode() == "require"
    del retained
    assert get_kernel_mode() == "require"


@parametrize_entry
def test_a_block_is_local_and_keeps_a_default_set_meanwhile(enter):
    with enter("off"):
        assert (get_kernel_mode(), get_default_mode()) == ("off", "auto")
        run_in_thread(use_kernels, "require")
        assert get_kernel_mode() == "off"
    assert (get_kernel_mode(), get_default_mode()) == ("require", "require")


@parametrize_entry
def test_a_bare_call_in_a_block_lasts_until_the_block_ends(enter):
    with enter("off"):
        use_kernels("require")
        assert (get_kernel_mode(), get_default_mode()) == ("require", "auto")
        with pytest.raises(KeyError), enter("auto"):
            raise KeyError
        assert get_kernel_mode() == "require"
    assert get_kernel_mode() == "auto"


def test_a_with_statement_never_changes_the_default(monkeypatch):
    """Fails if a Python release compiles `with` to other opcodes."""
    defaults, enter = [], kernel_mode._ModeScope.__enter__

    def record_default(scope):
        defaults.append(get_default_mode())
        return enter(scope)

    monkeypatch.setattr(kernel_mode._ModeScope, "__enter__", record_default)
    with use_kernels("off"):
        assert get_kernel_mode() == "off"
    with use_kernels(mode="require") as _, mx.stream(mx.cpu):
        assert get_kernel_mode() == "require"
    assert defaults == ["auto", "auto"]


def test_a_deferred_entry_revokes_only_its_own_default():
    first, second = use_kernels("off"), run_in_thread(use_kernels, "require")
    with first:
        assert (get_kernel_mode(), get_default_mode()) == ("off", "require")
    with second:
        assert (get_kernel_mode(), get_default_mode()) == ("require", "auto")
    third = use_kernels("off")
    run_in_thread(use_kernels, "off")
    with third, third:
        assert get_kernel_mode() == "off"
    assert get_kernel_mode() == "off"


def test_bare_calls_do_not_accumulate():
    for _ in range(50):
        use_kernels("off")
    with use_kernels("auto"):
        for _ in range(50):
            use_kernels("off")
        assert len(kernel_mode._CONTEXT_STACK.get()) <= 3
    assert len(kernel_mode._process_stack) <= 2


def test_a_copied_context_keeps_the_mode_of_its_block():
    with use_kernels("off"):
        context = contextvars.copy_context()
    assert (context.run(get_kernel_mode), get_kernel_mode()) == ("off", "auto")


def test_overlapping_blocks_in_asyncio_tasks():
    async def read_mode(mode, yield_count):
        with use_kernels(mode):
            for _ in range(yield_count):
                await asyncio.sleep(0)
            return get_kernel_mode()

    async def run_tasks():
        return await asyncio.gather(read_mode("off", 1), read_mode("require", 2))

    assert asyncio.run(run_tasks()) == ["off", "require"]
    assert get_kernel_mode() == "auto"


def test_a_backward_rule_neither_reads_nor_writes_the_default():
    modes = []

    def compute_gradient(cotangent, saved, input):
        modes.append(get_default_mode())
        run_in_thread(use_kernels, "require")
        modes.append(get_kernel_mode())
        return [cotangent]

    op = Differentiable(lambda x: [x + 1], lambda x: [x + 1], {(0,): compute_gradient})

    def compute_loss(input):
        with use_kernels("off"):
            return op(input)[0]

    mx.grad(compute_loss)(mx.array(1.0))
    assert (*modes, get_kernel_mode()) == ("auto", "off", "require")


def test_a_plan_is_made_in_the_mode_of_its_cache_key():
    def plan(subject):
        run_in_thread(use_kernels, "off")
        mode = get_kernel_mode()
        return lambda: mode

    assert plans.run_cached_plan(plan, None, []) == "auto"
    assert plans.run_cached_plan(plan, None, []) == "off"


def test_no_setting_is_lost_while_other_threads_take_gradients():
    barrier = threading.Barrier(4, timeout=TIMEOUT_SECONDS)

    def count_lost_settings(mode, enter):
        gradient = mx.grad(lambda x: functional.max_pool1d(x, 2).sum())
        lost_count = 0
        barrier.wait()
        for index in range(150):
            if enter is None:
                use_kernels(mode := ("auto", "off")[index % 2])
                gradient(mx.ones((1, 4)))
                lost_count += get_kernel_mode() != mode
            else:
                with enter(mode):
                    if mode != "require":
                        gradient(mx.ones((1, 4)))
                    lost_count += get_kernel_mode() != mode
        return lost_count

    interval, device = sys.getswitchinterval(), mx.default_device()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            modes = [None, "off", "auto", "require"]
            lost_counts = [*pool.map(count_lost_settings, modes, [None, *[enter_directly] * 3])]
    finally:
        sys.setswitchinterval(interval)
    assert lost_counts == [0] * 4
    assert (get_kernel_mode(), mx.default_device()) == ("off", device)
