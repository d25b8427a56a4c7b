-- A row is one version, and never changes.
CREATE TABLE templates (
    id text PRIMARY KEY,
    project_id text NOT NULL REFERENCES projects,
    name text NOT NULL,
    -- With its start command running, and from just before that began.
    snapshot_id text NOT NULL REFERENCES snapshots,
    unstarted_snapshot_id text NOT NULL REFERENCES snapshots,
    config jsonb NOT NULL,
    build text NOT NULL,
    create_time timestamptz NOT NULL DEFAULT clock_timestamp()
);

CREATE INDEX templates_name ON templates (project_id, name);
CREATE INDEX templates_snapshot ON templates (snapshot_id);
CREATE INDEX templates_unstarted_snapshot ON templates (unstarted_snapshot_id);

CREATE TABLE template_tags (
    project_id text NOT NULL,
    name text NOT NULL,
    tag text NOT NULL,
    template_id text NOT NULL REFERENCES templates ON DELETE CASCADE,
    PRIMARY KEY (project_id, name, tag)
);

CREATE INDEX template_tags_template ON template_tags (template_id);

CREATE TABLE builds (
    id text PRIMARY KEY,
    project_id text NOT NULL REFERENCES projects,
    name text NOT NULL,
    request_id text,
    state text NOT NULL DEFAULT 'running',
    template text NOT NULL DEFAULT '',
    failure text NOT NULL DEFAULT '',
    failure_output text NOT NULL DEFAULT '',
    -- Set until the sandbox in which it runs has been cleared away.
    sandbox_id text,
    -- When the API that runs it last said so.
    alive_time timestamptz NOT NULL DEFAULT now(),
    create_time timestamptz NOT NULL DEFAULT clock_timestamp(),
    end_time timestamptz,
    UNIQUE (project_id, request_id)
);

CREATE INDEX builds_name ON builds (project_id, name, create_time);
CREATE INDEX builds_unsettled ON builds (alive_time) WHERE state = 'running' OR sandbox_id IS NOT NULL;

CREATE TABLE build_logs (
    build_id text NOT NULL REFERENCES builds ON DELETE CASCADE,
    sequence bigint NOT NULL,
    text text NOT NULL,
    PRIMARY KEY (build_id, sequence)
);

-- The step cache. A key is a hash of the step and of the snapshot that it began from.
CREATE TABLE build_steps (
    project_id text NOT NULL REFERENCES projects,
    key text NOT NULL,
    snapshot_id text NOT NULL REFERENCES snapshots,
    -- What the step found out, such as an image's variables.
    result jsonb NOT NULL,
    use_time timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (project_id, key)
);

CREATE INDEX build_steps_snapshot ON build_steps (snapshot_id);

-- They are kept here because every API must reach them, and none has the object store.
CREATE TABLE uploads (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    project_id text NOT NULL REFERENCES projects,
    -- Unset until all of it has arrived.
    sha256 text,
    size_bytes bigint NOT NULL DEFAULT 0,
    -- A context's list of files, once a build has read it.
    listing bytea,
    use_time timestamptz NOT NULL DEFAULT now(),
    UNIQUE (project_id, sha256)
);

CREATE TABLE upload_chunks (
    upload_id bigint NOT NULL REFERENCES uploads ON DELETE CASCADE,
    number integer NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (upload_id, number)
);

-- Compressing them would take longer than sending them.
ALTER TABLE upload_chunks ALTER data SET STORAGE EXTERNAL;
