"""Fills a stack's database as long use would."""

from contextlib import AsyncExitStack

from skerry_common.layout import Layout
from skerry_stack import postgres
from skerry_store import events
from skerry_store.database import connect, open_database

# One in five is suspended, with a snapshot, and the rest are deleted. They are a minute apart, and
# otherwise like the one real sandbox that the stack has had.
_FILL = """
    WITH model AS (SELECT * FROM sandboxes LIMIT 1), made AS (
        SELECT n, token, now() - make_interval(mins => $1 - n + 1) AS time,
            CASE WHEN n % 5 = 0 THEN 'snp-' || token END AS snapshot
        FROM generate_series(1, $1) n, translate(left(md5(n::text), 20), '0189', 'wxyz') token
    ), saved AS (
        INSERT INTO snapshots (
            id, organisation_id, node, fingerprint, vcpus, memory_mib, disk_mib, sha256, stems
        )
        SELECT snapshot, organisation_id, node, vmm, vcpus, memory_mib, disk_mib, md5(token),
            ARRAY[snapshot]
        FROM model, made WHERE snapshot IS NOT NULL
    ), recorded AS (
        INSERT INTO sandboxes (
            id, organisation_id, project_id, name, template, vcpus, memory_mib, disk_mib, env,
            labels, timers, node, vmm, generation, applied_egress_version, create_request_id,
            state, memory_snapshot, disk_snapshot, create_time, state_time, active_time, due_time
        )
        SELECT 'sbx-' || token, organisation_id, project_id,
            CASE WHEN n % 2 = 0 THEN 'job-' || token END, template, vcpus, memory_mib, disk_mib,
            env, jsonb_build_object('team', 'team-' || n % 7), timers, node, vmm, 2, 1,
            md5(token)::uuid, CASE WHEN snapshot IS NULL THEN 'deleted' ELSE 'suspended' END,
            snapshot, snapshot, time, time, time, NULL
        FROM model, made ORDER BY n RETURNING id, project_id, state
    )
    SELECT id, project_id FROM recorded WHERE state = 'suspended'
"""


async def fill(layout: Layout, count: int) -> list[str]:
    """Returns the ids of those that are not deleted."""
    async with AsyncExitStack() as resources:
        # Unlike a service's connections, this one has no limit on a statement's time.
        connection = await connect(postgres.url(layout), patience_seconds=0)
        resources.callback(connection.terminate)
        rows = await connection.fetch(_FILL, count)
        # Otherwise the stack would do both of these by itself, in the middle of the timing.
        database = await resources.enter_async_context(open_database(postgres.url(layout)))
        await events.catch_up(database, rows[0]["project_id"])
        await connection.execute("VACUUM ANALYZE sandboxes, snapshots, events")
    return [row["id"] for row in rows]
