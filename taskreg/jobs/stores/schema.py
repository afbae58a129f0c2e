"""The store's format. Once released, a version's tables and their meaning never change; see docs/durable.md."""

from __future__ import annotations

VERSION = 1
# A `deadline_at` of none. It is not NULL, because the two databases sort NULL at opposite ends.
NEVER = 2**63 - 1

# `{serial}`, `{name}` and `{blob}` are the dialect's types. Large values come last, where SQLite reads them least.
TABLES = (
    "CREATE TABLE taskreg_meta (version INTEGER NOT NULL, epoch BIGINT NOT NULL)",
    f"INSERT INTO taskreg_meta (version, epoch) VALUES ({VERSION}, 0)",
    """CREATE TABLE taskreg_jobs (
        seq {serial} PRIMARY KEY,
        id {name} NOT NULL UNIQUE,
        handler TEXT NOT NULL,
        options TEXT NOT NULL,
        priority BIGINT NOT NULL,
        lane {name} NOT NULL,
        state TEXT NOT NULL,
        scheduled_for BIGINT NOT NULL,
        next_run BIGINT NOT NULL,
        deadline_at BIGINT NOT NULL,
        wake_at BIGINT,
        unmet BIGINT NOT NULL DEFAULT 0,
        attempts BIGINT NOT NULL DEFAULT 0,
        crashes BIGINT NOT NULL DEFAULT 0,
        epoch BIGINT NOT NULL DEFAULT 0,
        owner TEXT,
        claimed_at BIGINT,
        lease_until BIGINT,
        takeover_at BIGINT,
        receipt_state TEXT,
        receipt_for BIGINT,
        receipt_at BIGINT,
        receipt_epoch BIGINT,
        failed_at BIGINT,
        last_error TEXT,
        created_at BIGINT NOT NULL,
        after_ids TEXT NOT NULL,
        result {blob},
        arguments {blob} NOT NULL
    )""",
    "CREATE INDEX taskreg_jobs_by_wake ON taskreg_jobs (wake_at) WHERE wake_at IS NOT NULL",
    """CREATE INDEX taskreg_jobs_by_priority ON taskreg_jobs (lane, priority DESC, deadline_at, seq)
        WHERE state = 'queued'""",
    f"""CREATE INDEX taskreg_jobs_by_deadline ON taskreg_jobs (lane, deadline_at, priority DESC, seq)
        WHERE state = 'queued' AND deadline_at < {NEVER}""",
    "CREATE TABLE taskreg_waits (parent {name} NOT NULL, child {name} NOT NULL, PRIMARY KEY (parent, child))",
    "CREATE INDEX taskreg_waits_by_child ON taskreg_waits (child)",
)
