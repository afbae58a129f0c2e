from hypothesis import settings
from hypothesis import strategies as st

from taskreg.wire import Kind, Message, Status

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

_texts = st.just("") | st.text(max_size=12)
_any_byte = st.integers(0, 255)

message_arguments = st.fixed_dictionaries(
    {
        "transaction_id": st.binary(min_size=16, max_size=16),
        "kind": st.sampled_from(Kind) | _any_byte,
        "status": st.sampled_from(Status) | _any_byte,
        "sender": _texts,
        "action": _texts,
        "payload": st.binary(max_size=9) | st.binary(max_size=9).map(lambda start: start + b"\xab" * 1020),
        "timeout_ms": st.just(0) | st.integers(0, 2**32 - 1),
        "traceparent": _texts,
        "cluster": _texts,
        "recipient": _texts,
        "sent_us": st.just(0) | st.integers(0, 2**64 - 1),
        "tracestate": _texts,
    }
)
messages = message_arguments.map(lambda arguments: Message(**arguments))
