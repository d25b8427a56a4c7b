ALTER TABLE nodes ADD COLUMN warm_slots integer NOT NULL DEFAULT 0;
