-- Triggers write these, so no path that changes a sandbox can forget to.
CREATE TABLE events (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    project_id text NOT NULL,
    -- Given after the event has committed. `events.py` says why.
    sequence bigint,
    time timestamptz NOT NULL DEFAULT clock_timestamp(),
    kind text NOT NULL,
    sandbox text NOT NULL,
    name text,
    state text,
    previous_state text,
    failure text,
    checkpoint text,
    UNIQUE (project_id, sequence)
);

CREATE INDEX events_sandbox ON events (sandbox, sequence);

-- A project's events after `forgotten`, up to `last`, are all kept.
CREATE TABLE event_logs (
    project_id text PRIMARY KEY REFERENCES projects ON DELETE CASCADE,
    last bigint NOT NULL DEFAULT 0,
    forgotten bigint NOT NULL DEFAULT 0
);

CREATE FUNCTION record_sandbox_event() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO events (project_id, kind, sandbox, name, state, previous_state, failure)
    VALUES (
        NEW.project_id, 'state', NEW.id, NEW.name, NEW.state, OLD.state,
        CASE WHEN NEW.state = 'failed' OR OLD.state = 'creating' THEN NEW.failure END
    );
    RETURN NULL;
END
$$;

CREATE TRIGGER sandbox_recorded AFTER INSERT ON sandboxes
    FOR EACH ROW EXECUTE FUNCTION record_sandbox_event();
CREATE TRIGGER sandbox_state_changed AFTER UPDATE OF state ON sandboxes
    FOR EACH ROW WHEN (OLD.state <> NEW.state) EXECUTE FUNCTION record_sandbox_event();

CREATE FUNCTION record_checkpoint_event() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    subject checkpoints := coalesce(NEW, OLD);
BEGIN
    INSERT INTO events (project_id, kind, sandbox, name, checkpoint)
    VALUES (subject.project_id, TG_ARGV[0], subject.sandbox_id, subject.name, subject.id);
    RETURN NULL;
END
$$;

CREATE TRIGGER checkpoint_created AFTER INSERT ON checkpoints
    FOR EACH ROW EXECUTE FUNCTION record_checkpoint_event('checkpoint_create');
CREATE TRIGGER checkpoint_deleted AFTER DELETE ON checkpoints
    FOR EACH ROW EXECUTE FUNCTION record_checkpoint_event('checkpoint_delete');
