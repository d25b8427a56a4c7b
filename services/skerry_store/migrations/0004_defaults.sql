ALTER TABLE sandboxes
    -- For the calls that name none. Empty means root, and the user's home.
    ADD "user" text NOT NULL DEFAULT '',
    ADD cwd text NOT NULL DEFAULT '',
    ADD template_version text;
