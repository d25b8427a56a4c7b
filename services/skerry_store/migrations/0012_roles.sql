-- Until now the only keys were those that `skerry up` made.
ALTER TABLE api_keys
    -- A skerry.v1.Role.
    ADD role smallint NOT NULL DEFAULT 4;

ALTER TABLE api_keys ALTER role DROP DEFAULT;
