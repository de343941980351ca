-- What a step leaves behind for `check` and the reports: some records, and the sums of its charges by budget and day.
-- Each function that changes these returns what it has added to carried_digest().

CREATE OR REPLACE FUNCTION holdkeeper.record_digest(carried holdkeeper.carried_record) RETURNS numeric
LANGUAGE sql STABLE AS $$
    SELECT holdkeeper.digest_of(concat_ws(' ', carried.seq, carried.ts_ns, carried.extra, carried.subject))
$$;

CREATE OR REPLACE FUNCTION holdkeeper.total_digest(total holdkeeper.pruned_total) RETURNS numeric
LANGUAGE sql STABLE AS $$
    SELECT holdkeeper.digest_of(concat_ws(
        ' ', total.day - '1970-01-01', total.spent, total.charged, total.charges, total.own_charged, total.own_charges,
        holdkeeper.nanoseconds(total.last_at), to_json(total.tenant_id)))
$$;

CREATE OR REPLACE FUNCTION holdkeeper.credit_digest(credit holdkeeper.erased_credit) RETURNS numeric
LANGUAGE sql STABLE AS $$
    SELECT holdkeeper.digest_of(concat_ws(' ', credit.day - '1970-01-01', credit.kind, credit.amount, credit.category))
$$;

-- Each checkpoint states this.
CREATE OR REPLACE FUNCTION holdkeeper.carried_digest() RETURNS numeric
LANGUAGE sql STABLE AS $$
    SELECT (SELECT coalesce(sum(holdkeeper.record_digest(carried)), 0) FROM holdkeeper.carried_record carried)
         + (SELECT coalesce(sum(holdkeeper.total_digest(total)), 0) FROM holdkeeper.pruned_total total)
         + (SELECT coalesce(sum(holdkeeper.credit_digest(credit)), 0) FROM holdkeeper.erased_credit credit)
$$;

CREATE OR REPLACE FUNCTION holdkeeper.add_carried(added holdkeeper.carried_record[], OUT change numeric)
LANGUAGE plpgsql AS $$
BEGIN
    WITH saved AS (
        INSERT INTO holdkeeper.carried_record (seq, ts_ns, extra, subject)
        SELECT seq, ts_ns, extra, subject FROM unnest(added)
        RETURNING holdkeeper.record_digest(carried_record) AS digest)
    SELECT coalesce(sum(digest), 0) INTO change FROM saved;
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.drop_carried(seqs bigint[], OUT change numeric)
LANGUAGE plpgsql AS $$
BEGIN
    WITH dropped AS (
        DELETE FROM holdkeeper.carried_record WHERE seq = ANY (seqs)
        RETURNING holdkeeper.record_digest(carried_record) AS digest)
    SELECT -coalesce(sum(digest), 0) INTO change FROM dropped;
END $$;

-- `added` may have several rows for a budget and day.
CREATE OR REPLACE FUNCTION holdkeeper.add_totals(added holdkeeper.pruned_total[], OUT change numeric)
LANGUAGE plpgsql AS $$
BEGIN
    WITH saved AS (
        INSERT INTO holdkeeper.pruned_total AS total (
            tenant_id, day, spent, charged, charges, own_charged, own_charges, last_at)
        SELECT tenant_id, day, sum(spent), sum(charged), sum(charges), sum(own_charged), sum(own_charges), max(last_at)
        FROM unnest(added) GROUP BY tenant_id, day
        ON CONFLICT (tenant_id, day) DO UPDATE SET
            spent = total.spent + excluded.spent, charged = total.charged + excluded.charged,
            charges = total.charges + excluded.charges, own_charged = total.own_charged + excluded.own_charged,
            own_charges = total.own_charges + excluded.own_charges, last_at = greatest(total.last_at, excluded.last_at)
        RETURNING tenant_id, day, holdkeeper.total_digest(total) AS digest)
    SELECT coalesce(sum(digest - coalesce((  -- this reads the row as it was
        SELECT holdkeeper.total_digest(old) FROM holdkeeper.pruned_total old
        WHERE (tenant_id, day) = (saved.tenant_id, saved.day)), 0)), 0)
    INTO change FROM saved;
END $$;

-- The step's records, but for those of the holds and adjustments that go, and those that nothing reads.
CREATE OR REPLACE FUNCTION holdkeeper.lasting_records(step holdkeeper.prune_step) RETURNS holdkeeper.carried_record[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT ROW(seq, ts_ns, extra, CASE
            WHEN kind IN ('budget_set', 'budget_deleted') THEN 'budget ' || (extra ->> 'tenant_id')
            WHEN kind IN ('default_set', 'default_deleted') THEN 'default ' || (extra ->> 'prefix')
            WHEN kind = 'allowance_set' THEN 'allowance ' || (extra ->> 'tenant_id') END)::holdkeeper.carried_record
        FROM holdkeeper.audit, substr(extra ->> 'kind', 4) kind
        WHERE seq > step.after_seq AND seq <= step.cut_seq
          AND kind NOT IN ('hold_expired_started', 'hold_expired_completed', 'cleanup_run_completed', 'policy_covered',
                           'policy_dropped', 'checkpoint')
          AND ((extra ->> 'hold_id')::uuid = ANY (step.holds) OR seq = ANY (step.adjustments)) IS NOT TRUE);
END $$;

-- Of each subject, only the last record is needed. But a change of zone stays, as no more than that, since it dates
-- the charges of holds that are kept.
CREATE OR REPLACE FUNCTION holdkeeper.drop_superseded(subjects text[], OUT change numeric) LANGUAGE plpgsql AS $$
DECLARE
    superseded bigint[];
    zones holdkeeper.carried_record[];
BEGIN
    SELECT array_agg(seq), array_agg(ROW(seq, ts_ns, jsonb_build_object(
               'kind', kind, 'tenant_id', extra -> 'tenant_id', 'budget', jsonb_build_object('timezone', zone)), subject
           )::holdkeeper.carried_record) FILTER (WHERE kind = 'ai.budget_set' AND zone <> earlier_zone)
    INTO superseded, zones
    FROM (SELECT *, seq = max(seq) OVER (PARTITION BY subject) AS is_last,
                 lag(zone, 1, 'UTC') OVER (PARTITION BY subject, kind ORDER BY seq) AS earlier_zone
          FROM holdkeeper.carried_record,
               LATERAL (SELECT extra ->> 'kind' AS kind, extra #>> '{budget, timezone}' AS zone) fields
          WHERE subject = ANY (subjects)) of_subjects
    WHERE NOT is_last OR kind = 'ai.default_deleted';
    change := holdkeeper.drop_carried(superseded);
    change := change + holdkeeper.add_carried(zones);
END $$;

-- Adds the charges that go to the sums, and cuts their records down to what vouches for the receipts that stay.
CREATE OR REPLACE FUNCTION holdkeeper.sum_up(step holdkeeper.prune_step, OUT change numeric) LANGUAGE plpgsql AS $$
DECLARE
    keys CONSTANT text[] := step.holds;
    totals holdkeeper.pruned_total[];
    for_receipts holdkeeper.carried_record[];
BEGIN
    WITH going AS MATERIALIZED (
        SELECT place, at, kind, tenant, also, hold_id, amount, charge FROM holdkeeper.records
        WHERE hold_key = ANY (keys) AND charge <> 0
        UNION ALL
        SELECT place, at, kind, tenant, also, hold_id, amount, charge FROM holdkeeper.records
        WHERE place = ANY (step.adjustments)
    ), dated AS (  -- once for each of its budgets, in the zone that this one had
        SELECT *, first_value(day) OVER (PARTITION BY place ORDER BY position) AS charge_day
        FROM (SELECT place, at, charge, name, position, (at AT TIME ZONE coalesce((
                  SELECT extra #>> '{budget, timezone}' FROM holdkeeper.carried_record
                  -- With `=` on the subject, the planner could choose to read all records by seq.
                  WHERE subject >= 'budget ' || name AND (subject, seq) < ('budget ' || name, place)
                    AND extra ? 'budget' ORDER BY subject DESC, seq DESC LIMIT 1
              ), 'UTC'))::date AS day
              FROM going, unnest(tenant || also) WITH ORDINALITY budgets(name, position)
              WHERE charge <> 0 OFFSET 0) under_each
    ), summed AS (
        SELECT name, day, charge_day, position = 1 AS is_own, sum(charge) AS amount, count(*), max(at) AS last_at
        FROM dated GROUP BY 1, 2, 3, 4
    )
    SELECT ARRAY(
        SELECT ROW(name, day, amount, 0, 0, 0, 0, NULL)::holdkeeper.pruned_total FROM summed
        UNION ALL
        SELECT ROW(name, charge_day, 0, amount, count, amount * is_own::integer, count * is_own::integer, last_at
               )::holdkeeper.pruned_total FROM summed
    ), ARRAY(
        SELECT ROW(place, holdkeeper.nanoseconds(at), jsonb_strip_nulls(jsonb_build_object(
            'kind', 'ai.' || kind, 'tenant_id', tenant, 'pruned_hold_id', hold_id, 'amount_usd', amount::text)), NULL
        )::holdkeeper.carried_record FROM going WHERE kind IN ('hold_refunded', 'spend_adjusted'))
    INTO totals, for_receipts;

    change := holdkeeper.add_totals(totals) + holdkeeper.drop_carried(ARRAY(
        SELECT seq FROM holdkeeper.carried_record WHERE (extra ->> 'hold_id') COLLATE "C" = ANY (keys)));
    change := change + holdkeeper.add_carried(for_receipts);
END $$;

-- Deletes what erased budgets have besides the rows that are archived. Their own spend and their credit stay in the
-- sums over all budgets, under no name.
CREATE OR REPLACE FUNCTION holdkeeper.erase(names text[], OUT change numeric) LANGUAGE plpgsql AS $$
DECLARE
    nameless holdkeeper.pruned_total[];
BEGIN
    WITH dropped AS (
        DELETE FROM holdkeeper.pruned_total total WHERE tenant_id = ANY (names)
        RETURNING day, own_charged, own_charges, holdkeeper.total_digest(total) AS digest
    ), saved AS (
        INSERT INTO holdkeeper.erased_credit (day, category, kind, amount)
        SELECT day, category, kind, sum(amount)
        FROM holdkeeper.credit_move, holdkeeper.grant_names(tenant_id, grant_number)
        WHERE tenant_id = ANY (names) GROUP BY day, category, kind
        RETURNING holdkeeper.credit_digest(erased_credit) AS digest
    )
    SELECT (SELECT coalesce(sum(digest), 0) FROM saved) - coalesce(sum(digest), 0),
           array_agg(ROW('', day, 0, 0, 0, own_charged, own_charges, NULL)::holdkeeper.pruned_total)
               FILTER (WHERE own_charges > 0)
    INTO change, nameless FROM dropped;
    change := change + holdkeeper.add_totals(nameless) + holdkeeper.drop_carried(ARRAY(
        SELECT seq FROM holdkeeper.carried_record WHERE (extra ->> 'tenant_id') COLLATE "C" = ANY (names)));
    DELETE FROM holdkeeper.quarter_total WHERE tenant_id = ANY (names);
    DELETE FROM holdkeeper.budget WHERE tenant_id = ANY (names);
END $$;

-- Comes before the step's rows are deleted.
CREATE OR REPLACE FUNCTION holdkeeper.carry_over(step holdkeeper.prune_step, OUT change numeric)
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan SET enable_seqscan = off AS $$
DECLARE
    lasting CONSTANT holdkeeper.carried_record[] := holdkeeper.lasting_records(step);
BEGIN
    change := holdkeeper.add_carried(lasting);
    change := change + holdkeeper.sum_up(step);
    change := change + holdkeeper.drop_superseded(ARRAY(SELECT subject FROM unnest(lasting) WHERE subject IS NOT NULL));
    change := change + holdkeeper.erase(step.budgets);
END $$;
