-- Refusals and events. An event is stored in the transaction of its cause, under its budget's lock. A row in event_mark
-- remembers that it was made, or for low credit that it is armed.

CREATE OR REPLACE FUNCTION holdkeeper.add_event(type text, budget holdkeeper.budget, at timestamptz, figures jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO holdkeeper.event (at, type, tenant_id, data)
    VALUES (at, type, budget.tenant_id, jsonb_strip_nulls(
        holdkeeper.cap_json(budget) || figures
        || jsonb_build_object('label', budget.own -> 'label', 'prepaid', nullif(budget.prepaid, false))));
END $$;

-- Marks `subject` for the period that starts on `since`. False if it was marked already.
CREATE OR REPLACE FUNCTION holdkeeper.mark(tenant text, marked text, since date) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO holdkeeper.event_mark AS mark (tenant_id, subject, first_day) VALUES (tenant, marked, since)
    ON CONFLICT (tenant_id, subject) DO UPDATE SET first_day = since WHERE mark.first_day <> since;
    RETURN FOUND;
END $$;

-- Counts a refusal, or one that an observing budget would have made. The first of a period is an event.
CREATE OR REPLACE FUNCTION holdkeeper.note_refusal(budget holdkeeper.budget, requested numeric, at timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    is_observed CONSTANT boolean := budget.mode = 'observe';
BEGIN
    INSERT INTO holdkeeper.refusal_count AS counted (tenant_id, day, refused, observed, last_at, last_amount)
    VALUES (budget.tenant_id, holdkeeper.local_day(budget, at), (NOT is_observed)::integer, is_observed::integer,
            CASE WHEN NOT is_observed THEN at END, CASE WHEN NOT is_observed THEN requested END)
    ON CONFLICT (tenant_id, day) DO UPDATE SET
        refused = counted.refused + excluded.refused, observed = counted.observed + excluded.observed,
        last_at = coalesce(excluded.last_at, counted.last_at),
        last_amount = coalesce(excluded.last_amount, counted.last_amount);
    IF (is_observed OR budget.warn_from IS NOT NULL) AND holdkeeper.mark(
        budget.tenant_id, budget.period || CASE WHEN is_observed THEN ' observed' ELSE ' refused' END, budget.first_day)
    THEN
        PERFORM holdkeeper.add_event('budget.refused', budget, at, jsonb_build_object(
            'requested', holdkeeper.amount_text(requested), 'observed', is_observed));
        -- A grant from an older snapshot would not see the mark to clear it. This write makes that grant fail.
        UPDATE holdkeeper.budget stored SET used_at = at WHERE tenant_id = budget.tenant_id AND prepaid;
    END IF;
END $$;

-- A prepaid budget has no periods, so its first refusal after each grant is an event.
CREATE OR REPLACE FUNCTION holdkeeper.forget_refusals(tenant text) RETURNS void
LANGUAGE sql AS $$
    DELETE FROM holdkeeper.event_mark WHERE tenant_id = tenant AND subject IN ('lifetime refused', 'lifetime observed')
$$;

-- Makes the warning for one percentage of one cap, if that is due. Returns how much more can be spent before it is, or
-- NULL once it has been made.
CREATE OR REPLACE FUNCTION holdkeeper.warn_of_percent(budget holdkeeper.budget, percent text, at timestamptz)
RETURNS numeric LANGUAGE plpgsql AS $$
DECLARE
    marked CONSTANT text := budget.period || ' ' || percent || '%';
    amount CONSTANT numeric := budget.cap * percent::numeric * 0.01;
    warned_of CONSTANT numeric := (
        SELECT threshold FROM holdkeeper.event_mark
        WHERE (tenant_id, subject, first_day) = (budget.tenant_id, marked, budget.first_day));
BEGIN
    IF budget.spent < amount AND (warned_of IS NULL OR amount > warned_of) THEN
        IF warned_of IS NOT NULL THEN  -- a higher cap arms it again
            DELETE FROM holdkeeper.event_mark WHERE (tenant_id, subject) = (budget.tenant_id, marked);
        END IF;
        RETURN amount - budget.spent;
    ELSIF warned_of IS NULL THEN
        PERFORM holdkeeper.add_event('budget.warning', budget, at, jsonb_build_object('percent', percent));
    END IF;
    IF amount IS DISTINCT FROM warned_of THEN
        INSERT INTO holdkeeper.event_mark (tenant_id, subject, first_day, threshold)
        VALUES (budget.tenant_id, marked, budget.first_day, amount)
        ON CONFLICT (tenant_id, subject) DO UPDATE SET first_day = excluded.first_day, threshold = excluded.threshold;
    END IF;
    RETURN NULL;
END $$;

-- The same for low credit. It is armed only by having enough, so an account that starts empty makes no event.
CREATE OR REPLACE FUNCTION holdkeeper.warn_of_low_credit(budget holdkeeper.budget, at timestamptz) RETURNS numeric
LANGUAGE plpgsql AS $$
DECLARE
    least_credit CONSTANT numeric := budget.settings ->> 'warn_below';
    credit CONSTANT numeric := budget.cap - budget.spent;
BEGIN
    IF credit >= least_credit THEN
        PERFORM holdkeeper.mark(budget.tenant_id, 'enough credit', '-infinity');
        RETURN credit - least_credit;
    END IF;
    DELETE FROM holdkeeper.event_mark WHERE (tenant_id, subject) = (budget.tenant_id, 'enough credit');
    IF FOUND THEN
        PERFORM holdkeeper.add_event('credit.low', budget, at, jsonb_build_object(
            'credit', holdkeeper.amount_text(credit), 'warn_below', holdkeeper.amount_text(least_credit)));
    END IF;
    RETURN NULL;
END $$;

-- Makes the warnings that are due, and returns the budget with the `warn_from` at which to look again.
CREATE OR REPLACE FUNCTION holdkeeper.warned(INOUT budget holdkeeper.budget, at timestamptz)
LANGUAGE plpgsql AS $$
DECLARE
    until_next numeric := 'Infinity';
    under holdkeeper.period_cap;
    percent text;
BEGIN
    FOR under IN SELECT * FROM holdkeeper.caps_of(budget) WHERE cap > 0 ORDER BY end_day, period LOOP
        FOR percent IN SELECT jsonb_array_elements_text(budget.settings -> 'warn_at') LOOP
            until_next := least(
                until_next, holdkeeper.warn_of_percent(holdkeeper.under_cap(budget, under), percent, at));
        END LOOP;
    END LOOP;
    IF budget.settings ? 'warn_below' THEN
        until_next := least(until_next, holdkeeper.warn_of_low_credit(budget, at));
    END IF;
    budget.warn_from := budget.spent + until_next;
END $$;
