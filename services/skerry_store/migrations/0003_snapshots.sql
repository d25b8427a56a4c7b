-- What is durable in the object store. A row that nothing refers to is garbage, and the foreign keys
-- settle any race between collecting one and beginning to use it.
CREATE TABLE snapshots (
    id text PRIMARY KEY,
    organisation_id text NOT NULL REFERENCES organisations,
    -- Where it was made, and so most likely has a copy.
    node text NOT NULL,
    -- What can restore its memory. It is unset in a snapshot of the disk alone.
    fingerprint text,
    vcpus integer NOT NULL,
    memory_mib integer NOT NULL,
    disk_mib integer NOT NULL,
    sha256 text NOT NULL,
    stems text[] NOT NULL
);

CREATE TABLE checkpoints (
    id text PRIMARY KEY,
    project_id text NOT NULL REFERENCES projects,
    sandbox_id text NOT NULL REFERENCES sandboxes,
    name text,
    snapshot_id text NOT NULL REFERENCES snapshots,
    disk_only boolean NOT NULL,
    scheduled boolean NOT NULL,
    -- These differ from an earlier checkpoint's if programs have run, or the disk was written, since.
    cpu_mark text NOT NULL,
    disk_mark text NOT NULL,
    stored_bytes bigint NOT NULL,
    freeze_seconds double precision NOT NULL,
    create_time timestamptz NOT NULL DEFAULT clock_timestamp(),
    UNIQUE (sandbox_id, name)
);

CREATE INDEX checkpoints_listing ON checkpoints (project_id, create_time, id);
CREATE INDEX checkpoints_name ON checkpoints (project_id, name) WHERE name IS NOT NULL;
CREATE INDEX checkpoints_snapshot ON checkpoints (snapshot_id);

ALTER TABLE sandboxes
    ADD checkpoint text,
    ADD parent text,
    ADD timers jsonb NOT NULL DEFAULT '{}',
    -- Whether its node has, or may have, anything of it.
    ADD is_resident boolean NOT NULL DEFAULT false,
    -- The latest snapshots of its memory and of its disk: what it starts from when it has no VM,
    -- and what its next snapshot is compared with.
    ADD memory_snapshot text REFERENCES snapshots,
    ADD disk_snapshot text REFERENCES snapshots,
    ADD active_time timestamptz NOT NULL DEFAULT now(),
    -- When its schedule last took, or found no need for, a checkpoint of each kind.
    ADD disk_checkpoint_time timestamptz NOT NULL DEFAULT now(),
    ADD full_checkpoint_time timestamptz NOT NULL DEFAULT now(),
    -- When its timers should next be looked at.
    ADD due_time timestamptz DEFAULT now();

UPDATE sandboxes SET is_resident = true WHERE node IS NOT NULL AND state <> 'deleted';

CREATE INDEX sandboxes_due ON sandboxes (due_time) WHERE state <> 'deleted';
CREATE INDEX sandboxes_unreleased ON sandboxes (state_time) WHERE state = 'suspended' AND is_resident;
CREATE INDEX sandboxes_memory_snapshot ON sandboxes (memory_snapshot) WHERE memory_snapshot IS NOT NULL;
CREATE INDEX sandboxes_disk_snapshot ON sandboxes (disk_snapshot) WHERE disk_snapshot IS NOT NULL;

-- What has been asked of each sandbox, in the order in which it is carried out.
CREATE TABLE operations (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    sandbox_id text NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    request_id text,
    verb text NOT NULL,
    arguments jsonb NOT NULL,
    -- The snapshot that it starts from, which is kept until it ends.
    snapshot_id text REFERENCES snapshots,
    -- Once its node may have been told, it is finished or undone, and never just dropped.
    has_begun boolean NOT NULL DEFAULT false,
    is_over boolean NOT NULL DEFAULT false,
    -- The ids of what it made, or the gRPC code, reason and message of its failure.
    made text[] NOT NULL DEFAULT '{}',
    failure text[],
    create_time timestamptz NOT NULL DEFAULT now(),
    UNIQUE (sandbox_id, request_id)
);

CREATE INDEX operations_pending ON operations (sandbox_id, id) WHERE NOT is_over;
CREATE INDEX operations_snapshot ON operations (snapshot_id) WHERE snapshot_id IS NOT NULL;
CREATE INDEX operations_age ON operations (create_time);
