"""Passing a default limit, however far, is refused by name within a cap on memory."""

import sys

import pytest
from programs import ROOT, output_of


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mapped memory against RLIMIT_DATA")
@pytest.mark.parametrize(
    ("case", "mebibytes", "error", "words"),
    [
        ("frame_size", 64, "ProtocolError", "limit of 16777216"),
        ("nesting_received", 128, "ProtocolError", "deeper than 100"),
        ("lengths_that_lie", 128, "ProtocolError", "cut short"),
        ("containers_received", 128, "ProtocolError", "more than 1,000,000"),
        ("nesting_sent", 64, "ValueError", "cannot send this body"),
        ("containers_sent", 64, "ValueError", "more than 1,000,000"),
        ("quorum_depth", 64, "ValueError", "32 deep"),
        ("quorum_groups", 64, "ValueError", "1024 groups"),
        ("pending_tasks", 768, "CapacityExceeded", "max_pending"),
        ("unfinished_jobs", 384, "CapacityExceeded", "max_jobs"),
        ("batch", 128, "CapacityExceeded", "100,000 calls"),
        ("arguments", 192, "ValueError", "over 16,777,216"),
        ("request_size", 192, "MessageTooLarge", "limit is 16777216"),
        ("send_queue", 256, "TaskError", "the send queue is full"),
        ("handlers", 256, "TaskError", "too many handlers"),
        ("replay_cache", 768, "TaskError", "no room to keep its answer"),
    ],
)
def test_it_is_refused_by_name(case, mebibytes, error, words, tmp_path):
    [refusal] = output_of(ROOT / "tests" / "past_limits.py", case, mebibytes, cwd=tmp_path)
    assert refusal.startswith(f"{error}: ") and words in refusal
