CREATE TABLE previews (
    id text PRIMARY KEY,
    project_id text NOT NULL REFERENCES projects,
    sandbox_id text NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    port integer NOT NULL,
    -- SHA-256 of the token, which has 256 unguessable bits.
    digest bytea NOT NULL UNIQUE,
    request_id text,
    create_time timestamptz NOT NULL DEFAULT now(),
    expire_time timestamptz NOT NULL,
    UNIQUE (sandbox_id, request_id)
);

CREATE INDEX previews_expiry ON previews (expire_time);
