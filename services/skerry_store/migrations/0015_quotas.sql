-- Triggers write each change in what a project holds to a ledger, and one more holds the ledger's
-- increases to the quota. So no path that takes resources can miss either.

ALTER TABLE sandboxes
    -- While it is resuming: the sizes that its new VM is to have.
    ADD next_vcpus integer,
    ADD next_memory_mib integer,
    ADD next_disk_mib integer;

CREATE FUNCTION clones_mib(mounts jsonb) RETURNS integer LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(sum((mount -> 'size_mib')::integer), 0)::integer
    FROM jsonb_array_elements(mounts) mount WHERE (mount -> 'is_clone')::boolean
$$;

ALTER TABLE sandboxes
    ADD held_vcpus integer GENERATED ALWAYS AS (CASE
        WHEN state = 'resuming' THEN coalesce(next_vcpus, vcpus)
        WHEN state IN ('creating', 'running', 'paused') THEN vcpus ELSE 0
    END) STORED,
    ADD held_memory_mib integer GENERATED ALWAYS AS (CASE
        WHEN state = 'resuming' THEN coalesce(next_memory_mib, memory_mib)
        WHEN state IN ('creating', 'running', 'paused') THEN memory_mib ELSE 0
    END) STORED,
    ADD held_disk_mib integer GENERATED ALWAYS AS (CASE
        WHEN state IN ('deleting', 'deleted') THEN 0
        ELSE CASE state WHEN 'resuming' THEN greatest(next_disk_mib, disk_mib) ELSE disk_mib END
            + CASE volumes WHEN '[]' THEN 0 ELSE clones_mib(volumes) END
    END) STORED;

-- The sandboxes that are between two nodes by the platform's doing. Like those whose node is lost,
-- they keep their share of the quota meanwhile, and are not checked as they come back.
CREATE VIEW displaced AS
SELECT sandbox_id FROM operations
WHERE NOT is_over AND ((verb = 'restore' AND has_begun) OR arguments ->> 'target' <> '');

-- With the fields of skerry.v1.Quota. It is counted afresh, so no total can drift.
CREATE FUNCTION held_in(project text) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN jsonb_build_object(
        'sandboxes', count(*),
        'vcpus', coalesce(sum(CASE WHEN is_owed THEN vcpus ELSE held_vcpus END), 0),
        'memory_mib', coalesce(sum(CASE WHEN is_owed THEN memory_mib ELSE held_memory_mib END), 0),
        'storage_mib', coalesce(sum(held_disk_mib), 0) + (
            SELECT coalesce(sum(mib), 0) FROM (
                SELECT size_mib FROM volumes WHERE project_id = project
                UNION ALL
                SELECT disk_mib FROM checkpoints JOIN snapshots s ON s.id = snapshot_id
                WHERE project_id = project
                UNION ALL
                SELECT disk_mib FROM templates JOIN snapshots s ON s.id = snapshot_id
                WHERE project_id = project
            ) stored (mib)
        )
    ) FROM (
        SELECT *, held_vcpus = 0 AND (
            lost_state IN ('running', 'paused') OR id = ANY(ARRAY(TABLE displaced))
        ) AS is_owed
        FROM sandboxes WHERE project_id = project AND state <> 'deleted' AND held_disk_mib > 0
    ) held;
END
$$;

-- Rows are only added, so writers never wait for each other. `usage.py` merges old ones.
CREATE TABLE usage_changes (
    project_id text NOT NULL,
    time timestamptz NOT NULL DEFAULT clock_timestamp(),
    sandboxes integer NOT NULL DEFAULT 0,
    awake numeric NOT NULL DEFAULT 0,
    vcpus numeric NOT NULL DEFAULT 0,
    memory_mib numeric NOT NULL DEFAULT 0,
    storage_mib numeric NOT NULL DEFAULT 0,
    is_checked boolean NOT NULL DEFAULT false,
    is_merged boolean NOT NULL DEFAULT false
);

CREATE INDEX usage_changes_project ON usage_changes (project_id, time);
CREATE INDEX usage_changes_unmerged ON usage_changes (time) WHERE NOT is_merged;

INSERT INTO usage_changes (project_id, storage_mib)
SELECT id, (held_in(id) -> 'storage_mib')::numeric FROM projects;
INSERT INTO usage_changes (project_id, awake, vcpus, memory_mib)
SELECT project_id, 1, held_vcpus, held_memory_mib FROM sandboxes WHERE held_vcpus > 0;

CREATE FUNCTION record_sandbox_usage() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO usage_changes (
        project_id, sandboxes, awake, vcpus, memory_mib, storage_mib, is_checked
    ) VALUES (
        NEW.project_id,
        (NEW.held_disk_mib > 0)::integer - coalesce(OLD.held_disk_mib > 0, false)::integer,
        (NEW.held_vcpus > 0)::integer - coalesce(OLD.held_vcpus > 0, false)::integer,
        NEW.held_vcpus - coalesce(OLD.held_vcpus, 0),
        NEW.held_memory_mib - coalesce(OLD.held_memory_mib, 0),
        NEW.held_disk_mib - coalesce(OLD.held_disk_mib, 0),
        -- A VM is asked for in these two states. Any other change reports what has happened.
        NEW.state = 'creating' OR (
            NEW.state = 'resuming' AND NOT EXISTS (SELECT FROM displaced WHERE sandbox_id = NEW.id)
        )
    );
    RETURN NULL;
END
$$;

CREATE TRIGGER sandbox_usage AFTER INSERT ON sandboxes
    FOR EACH ROW EXECUTE FUNCTION record_sandbox_usage();
CREATE TRIGGER sandbox_usage_changed AFTER UPDATE ON sandboxes FOR EACH ROW WHEN (
    (OLD.held_vcpus, OLD.held_memory_mib, OLD.held_disk_mib)
        <> (NEW.held_vcpus, NEW.held_memory_mib, NEW.held_disk_mib)
) EXECUTE FUNCTION record_sandbox_usage();

CREATE FUNCTION record_storage_usage() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    subject record := coalesce(NEW, OLD);
    mib integer;
BEGIN
    IF TG_TABLE_NAME = 'volumes' THEN
        mib := subject.size_mib;
    ELSE
        mib := disk_mib FROM snapshots WHERE id = subject.snapshot_id;
    END IF;
    INSERT INTO usage_changes (project_id, storage_mib, is_checked)
    VALUES (subject.project_id, CASE TG_OP WHEN 'INSERT' THEN mib ELSE -mib END, TG_OP = 'INSERT');
    RETURN NULL;
END
$$;

CREATE TRIGGER volume_usage AFTER INSERT OR DELETE ON volumes
    FOR EACH ROW EXECUTE FUNCTION record_storage_usage();
CREATE TRIGGER checkpoint_usage AFTER INSERT OR DELETE ON checkpoints
    FOR EACH ROW EXECUTE FUNCTION record_storage_usage();
CREATE TRIGGER template_usage AFTER INSERT OR DELETE ON templates
    FOR EACH ROW EXECUTE FUNCTION record_storage_usage();

-- An exception's detail is a gRPC code, and its hint a reason.
CREATE FUNCTION keep_to_quota() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    limits jsonb;
    held jsonb;
    resource text;
    most bigint;
BEGIN
    SELECT quota - 'requests_per_second' INTO limits FROM projects
    WHERE id = NEW.project_id AND delete_time IS NULL;
    IF NOT FOUND THEN
        RAISE 'the project has been deleted' USING DETAIL = 'NOT_FOUND', HINT = 'PROJECT_NOT_FOUND';
    ELSIF limits = '{}' THEN
        RETURN NULL;
    END IF;
    -- This takes the turn. The next statement then sees all that the last holder took.
    SELECT quota INTO limits FROM projects WHERE id = NEW.project_id FOR NO KEY UPDATE;
    held := held_in(NEW.project_id);
    FOR resource, most IN SELECT * FROM jsonb_each_text(limits) LOOP
        -- A project that is over one quota can still do whatever takes no more of that.
        IF (to_jsonb(NEW) -> resource)::numeric > 0 AND (held -> resource)::bigint > most THEN
            RAISE 'the project''s quota of % is %, and this would take it to %; free some, or ask '
                'the operator for more', resource, most, held -> resource
                USING DETAIL = 'RESOURCE_EXHAUSTED', HINT = 'QUOTA_EXCEEDED';
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- At the commit, so that the turn is brief and is the last lock taken, and so that a checkpoint
-- which replaces another is judged with that one gone.
CREATE CONSTRAINT TRIGGER within_quota AFTER INSERT ON usage_changes INITIALLY DEFERRED
    FOR EACH ROW WHEN (NEW.is_checked) EXECUTE FUNCTION keep_to_quota();
