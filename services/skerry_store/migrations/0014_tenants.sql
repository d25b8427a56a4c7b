-- Their rows stay when they are deleted, as usage, audit records and revoked keys refer to them.
ALTER TABLE organisations ADD delete_time timestamptz, DROP CONSTRAINT organisations_name_key;

CREATE UNIQUE INDEX organisations_name ON organisations (name) WHERE delete_time IS NULL;

ALTER TABLE projects
    ADD delete_time timestamptz,
    -- The fields of skerry.v1.Quota that are set.
    ADD quota jsonb NOT NULL DEFAULT '{}',
    -- Each is a skerry.v1.Rules.
    ADD egress_default jsonb,
    ADD egress_ceiling jsonb,
    ADD internal_ranges text[] NOT NULL DEFAULT '{}',
    DROP CONSTRAINT projects_organisation_id_name_key;

CREATE UNIQUE INDEX projects_name ON projects (organisation_id, name) WHERE delete_time IS NULL;

-- Until now every project had all of its node's.
UPDATE projects SET internal_ranges = '{0.0.0.0/0}';

ALTER TABLE api_keys
    ADD name text NOT NULL DEFAULT '',
    ADD creator text NOT NULL DEFAULT '',
    ADD expire_time timestamptz,
    ADD revoke_time timestamptz;

CREATE INDEX api_keys_project ON api_keys (project_id);

CREATE VIEW active_keys AS
SELECT id, project_id, role, create_time, expire_time FROM api_keys
WHERE revoke_time IS NULL AND (expire_time IS NULL OR expire_time > now());

-- A link ends with the key that made it, and for these that is not known.
DELETE FROM previews;
ALTER TABLE previews ADD key_id text NOT NULL REFERENCES api_keys;

-- Unlogged, so that counting a request waits for no disk.
CREATE UNLOGGED TABLE request_rates (
    project_id text PRIMARY KEY,
    -- When the requests made so far will have been paid for.
    due_time timestamptz NOT NULL
);

-- Calls that are under way. `calls.py` says why they are not in the audit log at once.
CREATE TABLE open_calls (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    project_id text NOT NULL,
    time timestamptz NOT NULL DEFAULT now(),
    -- When the API that serves it last said so.
    alive_time timestamptz NOT NULL DEFAULT now(),
    key text NOT NULL,
    method text NOT NULL,
    sandbox text NOT NULL,
    detail text NOT NULL
);

ALTER TABLE audit_records ADD outcome text NOT NULL DEFAULT '';
