# docs/operations.md has an entry for each alert. Scrape the daemons of one database under one job.
groups:
  - name: holdkeeper
    rules:
      - alert: HoldkeeperTicksFailing
        expr: ai_expiry_consecutive_failures >= 10
        labels: {severity: sev-2}
        annotations:
          summary: The daemon has failed 10 or more ticks in a row.

      - alert: HoldkeeperBacklogOld
        expr: max by (job) (holdkeeper_oldest_pending_seconds) > 30 * 60
        labels: {severity: sev-2}
        annotations:
          summary: A lapsed hold has waited over 30 minutes to expire.

      - alert: HoldkeeperNoDaemon
        # A job whose daemons have all gone; one whose daemons answer but have stopped ticking; or none at all.
        expr: |
          count by (job) (last_over_time(ai_expiry_ticks_total[1d])) unless count by (job) (ai_expiry_ticks_total)
          or (
            sum by (job) (changes(ai_expiry_ticks_total[8m])) == 0
            and count by (job) (ai_expiry_ticks_total offset 8m)
          )
          or absent_over_time(ai_expiry_ticks_total[1d])
        for: 2m
        labels: {severity: sev-2}
        annotations:
          summary: No daemon is ticking, so no hold expires.

      - alert: HoldkeeperPolicyFailing
        expr: holdkeeper_policy_failures >= 2
        for: 5m
        labels: {severity: sev-3}
        annotations:
          summary: A policy keeps failing, so its holds are kept.

      - alert: HoldkeeperRelayStuck
        expr: max by (job) (holdkeeper_relay_stalled_seconds) > 60
        for: 4m
        labels: {severity: sev-3}
        annotations:
          summary: The external audit writer has taken no record for 5 minutes.

      - alert: HoldkeeperWebhookFailing
        expr: max by (job) (holdkeeper_webhook_undelivered_seconds) > 5 * 60
        labels: {severity: sev-3}
        annotations:
          summary: An event has waited over 5 minutes to be delivered by webhook.

      - alert: HoldkeeperSealerStuck
        expr: max by (job) (holdkeeper_unsealed_seconds) > 60
        for: 4m
        labels: {severity: sev-2}
        annotations:
          summary: Changes have waited too long to be sealed into the audit chain.
