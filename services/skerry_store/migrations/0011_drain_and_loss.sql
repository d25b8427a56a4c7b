ALTER TABLE nodes
    ADD fingerprint text NOT NULL DEFAULT '',
    ADD lost boolean NOT NULL DEFAULT false,
    -- Its row stays, as sandboxes that it once had refer to it.
    ADD is_deleted boolean NOT NULL DEFAULT false,
    -- Set while it is being drained.
    ADD drain_time timestamptz,
    ADD drain_total integer NOT NULL DEFAULT 0,
    ADD drain_problem text NOT NULL DEFAULT '';

ALTER TABLE sandboxes
    ADD restore_if_lost boolean NOT NULL DEFAULT false,
    -- Set while its node is lost: the state that it was in until then.
    ADD lost_state text;

CREATE INDEX sandboxes_stranded ON sandboxes (state_time)
    WHERE lost_state IS NOT NULL AND state = 'failed' AND restore_if_lost;

ALTER TABLE snapshots ADD capture_time timestamptz NOT NULL DEFAULT now();

ALTER TABLE events ADD age interval;
