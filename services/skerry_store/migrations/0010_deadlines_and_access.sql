ALTER TABLE sandboxes
    -- When its present run ends.
    ADD deadline_time timestamptz,
    -- The fields of skerry.v1.Ingress that are set.
    ADD ingress jsonb NOT NULL DEFAULT '{}',
    ADD annotations jsonb NOT NULL DEFAULT '{}',
    -- The rest of its policy. Each header is a host, a name and a value.
    ADD headers jsonb NOT NULL DEFAULT '[]',
    ADD reset_refused boolean NOT NULL DEFAULT false;

-- A secret that is unbound has no hosts, and an empty header.
ALTER TABLE secrets
    ADD labels jsonb NOT NULL DEFAULT '{}',
    ADD create_time timestamptz NOT NULL DEFAULT now();

UPDATE secrets SET create_time = update_time;

ALTER TABLE builds
    -- While it waits: the serialised skerry.v1.CreateBuildRequest that it has so far.
    ADD draft bytea,
    ADD failure_reason text NOT NULL DEFAULT '',
    ADD failure_line integer NOT NULL DEFAULT 0;

ALTER TABLE build_logs ADD time timestamptz NOT NULL DEFAULT now();

CREATE TABLE upload_aliases (
    project_id text NOT NULL,
    alias text NOT NULL,
    upload_id bigint NOT NULL REFERENCES uploads ON DELETE CASCADE,
    PRIMARY KEY (project_id, alias)
);

CREATE INDEX upload_aliases_upload ON upload_aliases (upload_id);
