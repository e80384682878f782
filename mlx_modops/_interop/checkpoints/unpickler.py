"""An unpickler that imports nothing, and calls nothing that the file names.

`pickle.Unpickler` with a restricted `find_class` is not enough: it sets attributes on whatever
that returns, hashes keys of any depth, and allocates by lengths and memo indices that the file
gives. This one interprets the opcodes that `pickletools` decodes, in linear time and memory.
"""

import pickletools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import batched
from typing import Any

from mlx_modops._interop.checkpoints.errors import CheckpointError

MAX_OPERATION_COUNT = 4_000_000
MAX_KEY_LENGTH = 1024

_LITERAL_OPCODES = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"}
    | {"STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE"}
    | {"BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
)
_TUPLE_LENGTHS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(frozen=True, slots=True)
class Global:
    """A class, function or constant that the file names."""

    module: str
    name: str


class Placeholder(dict[object, Any]):
    """An object of any class. It keeps only its items, as it may be a mapping of tensors."""

    __slots__ = ("constructor", "is_torch_module")

    def __init__(self, constructor: Global | None) -> None:
        self.constructor = constructor
        self.is_torch_module = False

    @property
    def class_name(self) -> str:
        constructor = self.constructor
        return f"{constructor.module:.80}.{constructor.name:.80}" if constructor else "object"


class Unpickler:
    """Builds containers and literals. Any other object is the result of a callback, or inert.

    Args:
        build_object: Takes a global and the arguments of its call. Returns None for a placeholder.
        load_persistent: Takes a persistent id.
    """

    def __init__(
        self,
        build_object: Callable[[Global, tuple[Any, ...]], object],
        load_persistent: Callable[[Any], object],
    ) -> None:
        self._build_object = build_object
        self._load_persistent = load_persistent
        self._operation_count = 0
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def load(self, stream: Any) -> Any:
        """Reads one pickle. `stream.read(n)` must not allocate more bytes than the stream has."""
        self._stack, self._marks, self._memo = [], [], {}
        for opcode, argument, _ in pickletools.genops(stream):
            self._count_operations(1)
            self._execute_opcode(opcode.name, argument)
        return self._stack.pop()

    def _count_operations(self, count: int) -> None:
        self._operation_count += count
        if self._operation_count > MAX_OPERATION_COUNT:
            raise CheckpointError(
                f"its pickle exceeds the limit of {MAX_OPERATION_COUNT:,} operations; "
                "save model.state_dict() alone"
            )

    def _execute_opcode(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        if opcode in _LITERAL_OPCODES:
            stack.append(argument)
            return
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                index = len(self._memo) if argument is None else argument
                if not 0 <= index < MAX_OPERATION_COUNT:
                    raise ValueError(f"a memo index exceeds the limit of {MAX_OPERATION_COUNT:,}")
                self._memo[index] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(self._pop_to_mark()))
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop_values(_TUPLE_LENGTHS[opcode])))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                constructor, arguments, *_ = self._pop_values(3 if opcode == "NEWOBJ_EX" else 2)
                stack.append(self._construct_object(constructor, arguments))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode == "NEWTRUE")
            case "BINPERSID":
                stack.append(self._load_persistent(stack.pop()))
            case "EMPTY_DICT" | "DICT":
                values = self._pop_to_mark() if opcode == "DICT" else []
                stack.append({})
                _set_items(stack[-1], batched(values, 2))
            case "SETITEM" | "SETITEMS":
                values = self._pop_values(2) if opcode == "SETITEM" else self._pop_to_mark()
                _set_items(stack[-1], batched(values, 2))
            # Sets become lists, so that their elements are never hashed.
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "LIST" | "FROZENSET":
                stack.append(self._pop_to_mark())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._pop_values(1) if opcode == "APPEND" else self._pop_to_mark()
                if not isinstance(stack[-1], Placeholder):
                    stack[-1].extend(values)
            case "GLOBAL":
                stack.append(_create_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_create_global(*self._pop_values(2)))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Placeholder) and isinstance(state, dict):
                    stack[-1].is_torch_module = "_parameters" in state and "_modules" in state
            case "INST" | "OBJ":  # the old-style classes of Python 2
                self._pop_to_mark()
                stack.append(Placeholder(None))
            case "EXT1" | "EXT2" | "EXT4":
                stack.append(Placeholder(None))
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "DUP":
                stack.append(stack[-1])
            case _ if opcode not in ("PROTO", "FRAME", "STOP"):
                raise ValueError(f"torch.load does not accept the pickle opcode {opcode}")

    def _pop_values(self, count: int) -> list[Any]:
        start = len(self._stack) - count
        if start < 0 or count < 0:
            raise ValueError("the pickle's stack underflows")
        values = self._stack[start:]
        del self._stack[start:]
        return values

    def _pop_to_mark(self) -> list[Any]:
        return self._pop_values(len(self._stack) - self._marks.pop())

    def _construct_object(self, constructor: object, arguments: object) -> object:
        if not isinstance(arguments, tuple):
            raise ValueError("the arguments of a call must be a tuple")
        if not isinstance(constructor, Global):
            return Placeholder(None)
        if (result := self._build_object(constructor, arguments)) is not None:
            return result
        placeholder = Placeholder(constructor)
        if constructor == Global("collections", "OrderedDict") and arguments:
            # Python 2 passes the items as an argument, which many calls could share.
            self._count_operations(len(arguments[0]))
            _set_items(placeholder, arguments[0])
        return placeholder


def _create_global(module: object, name: object) -> Global:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise ValueError("the module and name of a global must be strings")
    return Global(module[:MAX_KEY_LENGTH], name[:MAX_KEY_LENGTH])


def _set_items(mapping: object, items: Iterable[Any]) -> None:
    """Omits each key that cannot be a name, since hashing it may take unbounded time."""
    if not isinstance(mapping, dict):
        raise ValueError(f"items are set on a {type(mapping).__name__}")
    for key, value in items:
        if isinstance(key, int) and key.bit_length() <= 64:
            mapping[str(key)] = value
        elif isinstance(key, str) and len(key) <= MAX_KEY_LENGTH:
            mapping[key] = value
