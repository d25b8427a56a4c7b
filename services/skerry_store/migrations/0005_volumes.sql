CREATE TABLE volumes (
    id text PRIMARY KEY,
    project_id text NOT NULL REFERENCES projects,
    name text NOT NULL,
    size_mib integer NOT NULL,
    -- Its content, as the last writer left it. It is unset until there has been one.
    snapshot_id text REFERENCES snapshots,
    create_time timestamptz NOT NULL DEFAULT now(),
    update_time timestamptz NOT NULL DEFAULT now(),
    UNIQUE (project_id, name)
);

CREATE INDEX volumes_snapshot ON volumes (snapshot_id);

-- In the order of its drives. An entry that is not a clone is also the sandbox's lock on the volume.
ALTER TABLE sandboxes ADD volumes jsonb NOT NULL DEFAULT '[]';

CREATE INDEX sandboxes_volumes ON sandboxes USING gin (volumes jsonb_path_ops)
    WHERE state <> 'deleted';
