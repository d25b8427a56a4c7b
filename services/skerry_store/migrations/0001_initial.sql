CREATE TABLE organisations (
    id text PRIMARY KEY,
    name text NOT NULL UNIQUE,
    create_time timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE projects (
    id text PRIMARY KEY,
    organisation_id text NOT NULL REFERENCES organisations,
    name text NOT NULL,
    create_time timestamptz NOT NULL DEFAULT now(),
    UNIQUE (organisation_id, name),
    UNIQUE (organisation_id, id)
);

CREATE TABLE api_keys (
    id text PRIMARY KEY,
    organisation_id text NOT NULL,
    project_id text NOT NULL,
    -- SHA-256. A key is 256 random bits, so a slow hash would add nothing.
    digest bytea NOT NULL UNIQUE,
    create_time timestamptz NOT NULL DEFAULT now(),
    FOREIGN KEY (organisation_id, project_id) REFERENCES projects (organisation_id, id)
);

-- Nodes serve every organisation.
CREATE TABLE nodes (
    name text PRIMARY KEY,
    connected boolean NOT NULL,
    vmm text NOT NULL,
    vcpus integer NOT NULL,
    memory_mib integer NOT NULL,
    disk_mib integer NOT NULL,
    templates text[] NOT NULL,
    dataplane_address text NOT NULL
);

CREATE TABLE sandboxes (
    id text PRIMARY KEY,
    organisation_id text NOT NULL,
    project_id text NOT NULL,
    name text,
    template text NOT NULL,
    vcpus integer NOT NULL,
    memory_mib integer NOT NULL,
    disk_mib integer NOT NULL,
    env jsonb NOT NULL,
    labels jsonb NOT NULL,
    state text NOT NULL,
    node text REFERENCES nodes,
    vmm text,
    generation bigint NOT NULL DEFAULT 0,
    failure text,
    -- Set when it is the create that failed: the gRPC code and the reason that its caller gets.
    failure_code text,
    failure_reason text,
    create_request_id text,
    delete_request_id text,
    create_time timestamptz NOT NULL DEFAULT clock_timestamp(),
    state_time timestamptz NOT NULL DEFAULT clock_timestamp(),
    FOREIGN KEY (organisation_id, project_id) REFERENCES projects (organisation_id, id)
);

CREATE UNIQUE INDEX sandboxes_name ON sandboxes (project_id, name) WHERE state <> 'deleted';
CREATE UNIQUE INDEX sandboxes_create_request ON sandboxes (project_id, create_request_id)
    WHERE create_request_id IS NOT NULL;
CREATE INDEX sandboxes_delete_request ON sandboxes (project_id, delete_request_id)
    WHERE delete_request_id IS NOT NULL;
CREATE INDEX sandboxes_listing ON sandboxes (project_id, create_time, id) WHERE state <> 'deleted';
CREATE INDEX sandboxes_labels ON sandboxes USING gin (labels jsonb_path_ops)
    WHERE state <> 'deleted';
CREATE INDEX sandboxes_node ON sandboxes (node) WHERE state <> 'deleted';
CREATE INDEX sandboxes_unsettled ON sandboxes (state_time) WHERE state IN ('creating', 'deleting');

CREATE TABLE sandbox_traces (
    sandbox_id text PRIMARY KEY REFERENCES sandboxes ON DELETE CASCADE,
    -- A serialised skerry.v1.Trace.
    trace bytea NOT NULL
);
