-- A token's key is in no table. A revoked one keeps its row, or a restart would register it again.
CREATE TABLE join_tokens (
    id text PRIMARY KEY,
    -- Empty for any name.
    node text NOT NULL,
    reusable boolean NOT NULL,
    use_count integer NOT NULL DEFAULT 0,
    is_revoked boolean NOT NULL DEFAULT false,
    create_time timestamptz NOT NULL DEFAULT now(),
    expire_time timestamptz NOT NULL
);

-- A node is enrolled before it first connects, and so before it has a row in nodes.
CREATE TABLE enrolments (
    node text PRIMARY KEY,
    -- Its certificates carry this, so they do not pass for those of a later node with its name.
    id text NOT NULL,
    keys_digest bytea NOT NULL,
    join_token_id text NOT NULL,
    create_time timestamptz NOT NULL DEFAULT now()
);
