"""Reads the plain data in a pickle, and refuses anything else.

Python's own unpickler will not do, even without `find_class`. It keeps the stack frames of every event, which
take gigabytes, and a few bytes can make it fill the memory with its memo, or hash a nested tuple for ever.
"""

import pickle
import pickletools
import re
import struct
from collections.abc import Collection
from typing import Any, BinaryIO

from gpucts.errors import BadInput

_CHUNK = 2**22
_LOOKAHEAD = 2**13
"""So many bytes are at hand before each opcode, which is enough for any argument but a long string."""
_LONGEST_STRING = 2**26
_DEEPEST_STACK = 2**23
_MOST_SHARED_STRINGS = 10_000
_REFERENCES = re.compile(rb"(?:j....|h.){1,1000}", re.DOTALL)
_NO_FRAMES: list[Any] = []
"""Takes the place of every list of stack frames."""
_CONSTANTS = {
    pickle.NONE[0]: None,
    pickle.NEWTRUE[0]: True,
    pickle.NEWFALSE[0]: False,
    pickle.EMPTY_TUPLE[0]: (),
}
_OTHER_FORMATS = {
    b"PK": "a zip archive, as torch.save writes",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"(\xb5/\xfd": "compressed with zstd; unpack it first",
    b"\xfd7zXZ": "compressed with xz; unpack it first",
    b"BZh": "compressed with bzip2; unpack it first",
    b"{": "JSON",
    b"<": "HTML or XML",
}

(
    _MEMOIZE,
    _BINGET,
    _LONG_BINGET,
    _BINPUT,
    _LONG_BINPUT,
    _MARK,
    _STOP,
    _PROTO,
    _FRAME,
) = b"\x94hjqr(.\x80\x95"
_BININT1, _BININT2, _BININT, _LONG1, _BINFLOAT, _SHORT_BINUNICODE, _BINUNICODE = b"KMJ\x8aG\x8cX"
_EMPTY_DICT, _SETITEM, _SETITEMS, _EMPTY_LIST, _APPEND, _APPENDS = b"}su]ae"
_TUPLE, _TUPLE1, _TUPLE2, _TUPLE3 = b"t\x85\x86\x87"


def load_plain(file: BinaryIO, keys: Collection[str], most_objects: int) -> Any:
    """Returns the pickle's data. Of each dict it keeps only these keys, and it drops all stack frames."""
    start = file.read(8)
    if not start:
        raise BadInput("the file is empty")
    if start[0] != _PROTO:
        kind = next((kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic)), None)
        raise BadInput(f"not a pickle: it is {kind}" if kind else "not a pickle of protocol 2 or later")
    try:
        return _Loader(file, start, frozenset(keys), most_objects).load()
    except (IndexError, TypeError, ValueError, AttributeError, struct.error) as error:
        raise BadInput("the pickle is damaged") from error


class _Loader:
    def __init__(self, file: BinaryIO, start: bytes, keys: frozenset[str], most_objects: int) -> None:
        self._file, self._data, self._keys, self._most_objects = file, start, keys, most_objects
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: list[Any] = []
        self._strings: dict[bytes, str] = {}
        self._stored = 0
        """The containers made so far, and the items in them."""
        self._stopped = False

    def load(self) -> Any:
        while not self._stopped:
            more = self._file.read(_CHUNK)
            if not more and not self._data:
                raise BadInput("the pickle is cut short. Was it still being written or copied?")
            self._data += more
            end = len(self._data) - _LOOKAHEAD if more else len(self._data)
            # With the padding, an argument that is cut off does not look like damage.
            done = self._run(self._data if more else self._data + bytes(_LOOKAHEAD), end)
            if done > len(self._data) or (not more and done < end):
                done = len(self._data)
            self._data = self._data[done:]
            if max(len(self._memo), self._stored // 3) > self._most_objects:
                raise BadInput(f"the pickle has more than the limit of {self._most_objects:,} objects")
            if len(self._stack) + len(self._marks) > _DEEPEST_STACK:
                raise BadInput("the pickle is damaged")
        return self._stack.pop()

    def _run(self, data: bytes, end: int) -> int:
        """Runs the opcodes that begin before `end`, and returns the position of the next.

        A million events are twenty million opcodes, so this is one loop with the most frequent ones first.
        """
        stack, marks, memo, keys = self._stack, self._marks, self._memo, self._keys
        push, number, at = stack.append, int.from_bytes, 0
        while at < end:
            op = data[at]
            at += 1
            if op == _BINGET:
                push(memo[data[at]])
                at += 1
            elif op == _MEMOIZE:
                memo.append(stack[-1])
            elif op == _LONG_BINGET:
                push(memo[number(data[at : at + 4], "little")])
                at += 4
            elif op == _MARK:
                marks.append(len(stack))
                if stack and stack[-1] is _NO_FRAMES and (references := _REFERENCES.match(data, at)):
                    at = references.end()
            elif op == _LONG1:
                first, at = at + 1, at + 1 + data[at]
                push(number(data[first:at], "little", signed=True))
            elif op == _BININT1:
                push(data[at])
                at += 1
            elif op == _EMPTY_DICT:
                push({})
                self._stored += 3
            elif op in (_SETITEMS, _SETITEM):
                first = marks.pop() if op == _SETITEMS else len(stack) - 2
                table, items = stack[first - 1], iter(stack[first:])
                for key in items:
                    value = next(items, None)
                    if type(key) is str and key in keys:
                        table[key] = value
                del stack[first:]
            elif op == _EMPTY_LIST:
                push(_NO_FRAMES if stack and stack[-1] == "frames" else [])
                self._stored += 3
            elif op in (_APPENDS, _APPEND):
                first = marks.pop() if op == _APPENDS else len(stack) - 1
                if stack[first - 1] is not _NO_FRAMES:
                    stack[first - 1].extend(stack[first:])
                    self._stored += len(stack) - first
                del stack[first:]
            elif op == _BININT:
                push(number(data[at : at + 4], "little", signed=True))
                at += 4
            elif op == _BININT2:
                push(data[at] | data[at + 1] << 8)
                at += 2
            elif op == _SHORT_BINUNICODE:
                first, at = at + 1, at + 1 + data[at]
                push(self._strings.get(data[first:at]) or self._string(data[first:at]))
            elif op == _BINUNICODE:
                if (length := number(data[at : at + 4], "little")) > _LONGEST_STRING:
                    raise BadInput("the pickle is damaged")
                if at + 4 + length + _LOOKAHEAD > len(data):
                    return at - 1
                first, at = at + 4, at + 4 + length
                push(self._string(data[first : min(at, first + _LOOKAHEAD)]))
            elif op == _STOP:
                self._stopped = True
                break
            else:
                at = self._run_rare(op, data, at)
        return at

    def _run_rare(self, op: int, data: bytes, at: int) -> int:
        stack, memo = self._stack, self._memo
        if op in (_TUPLE, _TUPLE1, _TUPLE2, _TUPLE3):
            first = self._marks.pop() if op == _TUPLE else len(stack) - (op - _TUPLE1 + 1)
            self._stored += 1 + len(stack) - first
            stack[first:] = [tuple(stack[first:])]
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
        elif op in (_BINPUT, _LONG_BINPUT):
            first, at = at, at + (1 if op == _BINPUT else 4)
            if (index := int.from_bytes(data[first:at], "little")) > len(memo):
                raise BadInput("the pickle is damaged")
            memo[index : index + 1] = [stack[-1]]
        elif op == _BINFLOAT:
            stack.append(struct.unpack_from(">d", data, at)[0])
            at += 8
        elif op in (_PROTO, _FRAME):
            at += 1 if op == _PROTO else 8
        elif known := next((each for each in pickletools.opcodes if each.code == chr(op)), None):
            raise BadInput(
                f"the pickle holds more than plain data (it has the opcode {known.name}). "
                "Loading that could run code, so only dicts, lists, tuples, text and numbers are read"
            )
        else:
            raise BadInput("the pickle is damaged")
        return at

    def _string(self, content: bytes) -> str:
        """Events repeat a few strings, and each copy would take memory."""
        text = content.decode(errors="replace")
        if len(content) < 256 and len(self._strings) < _MOST_SHARED_STRINGS:
            self._strings[content] = text
        return text
