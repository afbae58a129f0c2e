"""Builds and drives peer.cpp, the judge of the codec in the tests and in `make fuzz`."""

import contextlib
import shutil
import subprocess
from pathlib import Path

from taskreg.errors import ProtocolError
from taskreg.wire import Message

PROTOCOL = Path(__file__).parents[2] / "protocol"
SCHEMA = PROTOCOL / "schema.fbs"


def missing_tool():
    """What the peer cannot be built without, or None."""
    for program in ("flatc", "c++"):
        if not shutil.which(program):
            return program
    probe = "#if !__has_include(<flatbuffers/flatbuffers.h>)\n#error\n#endif\n"
    found = subprocess.run(["c++", "-E", "-x", "c++", "-"], input=probe, text=True, capture_output=True)
    return "the FlatBuffers C++ headers" if found.returncode else None


def fields(message):
    """A message as the peer sees it: in the schema's order, with strings as their bytes."""
    return (
        message.raw_id,
        message.kind,
        message.status,
        message.sender.encode(),
        message.action.encode(),
        message.payload,
        message.timeout_ms,
        message.traceparent.encode(),
        message.cluster.encode(),
        message.recipient.encode(),
        message.sent_us,
        message.tracestate.encode(),
    )


class CppPeer:
    def __init__(self, process):
        self._process = process

    @classmethod
    @contextlib.contextmanager
    def start(cls, folder):
        """Build the peer in `folder`, and run it for the length of a `with` block."""
        program = Path(folder, "peer")
        subprocess.run(["flatc", "--cpp", "-o", folder, SCHEMA], check=True)
        source = Path(__file__).with_name("peer.cpp")
        subprocess.run(["c++", "-std=c++17", "-I", folder, "-o", program, source], check=True)
        with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            yield cls(process)

    def read(self, frame, prefixed=False):
        """The frame's `fields`, or None if the verifier refuses it."""
        return self._ask("read", prefixed, [frame])

    def build(self, message, prefixed=False):
        return self._ask("build", prefixed, fields(message))[0]

    def judge(self, frame):
        """Assert that `decode` gives the C++ verdict on any bytes, and say whether they are a message."""
        expected = self.read(frame)
        if expected and not all(_is_utf8(expected[slot]) for slot in (3, 4, 7, 8, 9, 11)):
            expected = None  # the one check that C++ does not make
        try:
            actual = fields(Message.decode(frame))
        except ProtocolError:
            actual = None
        assert actual == expected, f"{frame.hex()}: we read {actual}, C++ reads {expected}"
        return actual is not None

    def _ask(self, command, prefixed, values):
        words = [f"x{value.hex()}" if isinstance(value, bytes) else str(int(value)) for value in values]
        print(f"{command}-prefixed" if prefixed else command, *words, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline().split()
        assert answer, "the C++ peer has crashed"
        if answer == ["invalid"]:
            return None
        return tuple(bytes.fromhex(word[1:]) if word[0] == "x" else int(word) for word in answer)


def _is_utf8(data):
    return data.decode(errors="ignore").encode() == data
