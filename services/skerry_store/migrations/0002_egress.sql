ALTER TABLE sandboxes
    ADD allow text[] NOT NULL DEFAULT '{}',
    ADD deny text[] NOT NULL DEFAULT '{}',
    ADD secrets text[] NOT NULL DEFAULT '{}',
    -- Counts the changes to those three, and says which of them its node has put in force.
    ADD egress_version bigint NOT NULL DEFAULT 1,
    ADD applied_egress_version bigint NOT NULL DEFAULT 0;

CREATE INDEX sandboxes_unapplied ON sandboxes (state_time)
    WHERE state = 'running' AND applied_egress_version < egress_version;

CREATE TABLE secrets (
    id text PRIMARY KEY,
    -- The narrowest of these three that is set is its scope.
    organisation_id text NOT NULL REFERENCES organisations,
    project_id text REFERENCES projects,
    sandbox_id text REFERENCES sandboxes ON DELETE CASCADE,
    name text NOT NULL,
    hosts text[] NOT NULL,
    header text NOT NULL,
    env text NOT NULL,
    -- No limit where the requests are 0.
    rate_requests integer NOT NULL,
    rate_seconds integer NOT NULL,
    sandbox_rate_requests integer NOT NULL,
    sandbox_rate_seconds integer NOT NULL,
    ciphertext bytea NOT NULL,
    version bigint NOT NULL DEFAULT 1,
    update_time timestamptz NOT NULL DEFAULT now()
);

CREATE UNIQUE INDEX secrets_name
    ON secrets (organisation_id, name, coalesce(project_id, ''), coalesce(sandbox_id, ''));
CREATE INDEX secrets_sandbox ON secrets (sandbox_id) WHERE sandbox_id IS NOT NULL;

CREATE TABLE secret_uses (
    secret_id text REFERENCES secrets ON DELETE CASCADE,
    -- Empty in the row that counts all sandboxes together.
    sandbox_id text,
    period_end timestamptz NOT NULL,
    used integer NOT NULL,
    PRIMARY KEY (secret_id, sandbox_id)
);

-- The installation's one root, which guests trust.
CREATE TABLE authority (
    is_the_one boolean PRIMARY KEY DEFAULT true CHECK (is_the_one),
    certificate text NOT NULL,
    ciphertext bytea NOT NULL
);

CREATE TABLE audit_records (
    sequence bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    organisation_id text NOT NULL,
    -- Unset where it concerns the whole organisation.
    project_id text,
    store_time timestamptz NOT NULL DEFAULT now(),
    -- The rest are the fields of skerry.v1.AuditRecord.
    time timestamptz NOT NULL,
    kind smallint NOT NULL,
    count integer NOT NULL,
    sandbox text NOT NULL,
    protocol text NOT NULL,
    host text NOT NULL,
    port integer NOT NULL,
    method text NOT NULL,
    path text NOT NULL,
    rule text NOT NULL,
    secret text NOT NULL,
    detail text NOT NULL,
    key text NOT NULL
);

CREATE INDEX audit_records_organisation ON audit_records (organisation_id, sequence);
CREATE INDEX audit_records_sandbox ON audit_records (sandbox, sequence);
CREATE INDEX audit_records_age ON audit_records (store_time);

-- The request ids and audit batches of the last day, so that a repeat of one changes nothing.
CREATE TABLE receipts (
    id text PRIMARY KEY,
    store_time timestamptz NOT NULL DEFAULT now()
);

CREATE INDEX receipts_age ON receipts (store_time);
