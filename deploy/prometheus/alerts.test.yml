# promtool test rules alerts.test.yml. A series has one value a minute, from minute 0.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: the tenth failure in a row fires, and a success ends it
    interval: 1m
    input_series:
      - {series: 'ai_expiry_consecutive_failures{job="a", instance="one"}', values: 0 9 10 0}
    alert_rule_test:
      - {alertname: HoldkeeperTicksFailing, eval_time: 1m}
      - alertname: HoldkeeperTicksFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: sev-2, job: a, instance: one}
            exp_annotations: {summary: The daemon has failed 10 or more ticks in a row.}
      - {alertname: HoldkeeperTicksFailing, eval_time: 3m}

  - name: a backlog over 30 minutes old fires once, however many daemons see it
    interval: 1m
    input_series:
      - {series: 'holdkeeper_oldest_pending_seconds{job="a", instance="one"}', values: 1740 1800 1860 0}
      - {series: 'holdkeeper_oldest_pending_seconds{job="a", instance="two"}', values: 1740 1800 1860 0}
    alert_rule_test:
      - {alertname: HoldkeeperBacklogOld, eval_time: 1m}
      - alertname: HoldkeeperBacklogOld
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: sev-2, job: a}
            exp_annotations: {summary: A lapsed hold has waited over 30 minutes to expire.}
      - {alertname: HoldkeeperBacklogOld, eval_time: 3m}

  - name: a job's last daemon is missed, though another job has one
    interval: 1m
    input_series:
      - {series: 'ai_expiry_ticks_total{job="a", instance="one"}', values: 1+2x2 stale}
      - {series: 'ai_expiry_ticks_total{job="a", instance="two"}', values: 1+2x9 stale}
      - {series: 'ai_expiry_ticks_total{job="b", instance="three"}', values: 1+2x60}
    alert_rule_test:
      - {alertname: HoldkeeperNoDaemon, eval_time: 11m}
      - {alertname: HoldkeeperNoDaemon, eval_time: 12m, exp_alerts: &no_daemon [{
          exp_labels: {severity: sev-2, job: a},
          exp_annotations: &no_daemon_summary {summary: "No daemon is ticking, so no hold expires."}}]}
      - {alertname: HoldkeeperNoDaemon, eval_time: 60m, exp_alerts: *no_daemon}

  - name: a daemon that answers but has stopped ticking fires
    interval: 1m
    input_series:
      - {series: 'ai_expiry_ticks_total{job="a", instance="one"}', values: 7x20}
    alert_rule_test:
      - {alertname: HoldkeeperNoDaemon, eval_time: 9m}
      - {alertname: HoldkeeperNoDaemon, eval_time: 10m, exp_alerts: *no_daemon}

  - name: a daemon that was never started fires
    interval: 1m
    alert_rule_test:
      - alertname: HoldkeeperNoDaemon
        eval_time: 2m
        exp_alerts: [{exp_labels: {severity: sev-2}, exp_annotations: *no_daemon_summary}]

  - name: the slowest ticks and a restart stay quiet
    interval: 1m
    input_series:
      - {series: 'ai_expiry_ticks_total{job="a", instance="one"}', values: 1x5 2x5 stale 1x5 2x5}
    alert_rule_test:
      - {alertname: HoldkeeperNoDaemon, eval_time: 5m}
      - {alertname: HoldkeeperNoDaemon, eval_time: 13m}
      - {alertname: HoldkeeperNoDaemon, eval_time: 18m}
      - {alertname: HoldkeeperNoDaemon, eval_time: 24m}

  - name: a policy that keeps failing fires, and one that failed once or recovers does not
    interval: 1m
    input_series:
      - {series: 'holdkeeper_policy_failures{job="a", instance="failing"}', values: 2+2x5 0}
      - {series: 'holdkeeper_policy_failures{job="a", instance="once"}', values: 1x6}
      - {series: 'holdkeeper_policy_failures{job="a", instance="recovers"}', values: 5 9 0 3 0 4 0}
    alert_rule_test:
      - {alertname: HoldkeeperPolicyFailing, eval_time: 4m}
      - alertname: HoldkeeperPolicyFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: sev-3, job: a, instance: failing}
            exp_annotations: {summary: "A policy keeps failing, so its holds are kept."}
      - {alertname: HoldkeeperPolicyFailing, eval_time: 6m}

  - name: a stuck relay fires, and one that is only behind does not
    interval: 1m
    input_series:
      - {series: 'holdkeeper_relay_stalled_seconds{job="a", instance="one"}', values: 1+60x5 0}
      - {series: 'holdkeeper_relay_stalled_seconds{job="b", instance="two"}', values: 4x6}
      - {series: 'holdkeeper_relay_lag_records{job="b", instance="two"}', values: 90000x6}
    alert_rule_test:
      - {alertname: HoldkeeperRelayStuck, eval_time: 4m}
      - alertname: HoldkeeperRelayStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: sev-3, job: a}
            exp_annotations: {summary: The external audit writer has taken no record for 5 minutes.}
      - {alertname: HoldkeeperRelayStuck, eval_time: 6m}

  - name: an undelivered event fires, though one daemon has no URL, and a short failure does not
    interval: 1m
    input_series:
      - {series: 'holdkeeper_webhook_undelivered_seconds{job="a", instance="one"}', values: 1+60x5 0}
      - {series: 'holdkeeper_webhook_undelivered_seconds{job="a", instance="no-url"}', values: 0x6}
      - {series: 'holdkeeper_webhook_undelivered_seconds{job="b", instance="two"}', values: 1 61 121 0 1 61 0}
    alert_rule_test:
      - {alertname: HoldkeeperWebhookFailing, eval_time: 4m}
      - alertname: HoldkeeperWebhookFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: sev-3, job: a}
            exp_annotations: {summary: An event has waited over 5 minutes to be delivered by webhook.}
      - {alertname: HoldkeeperWebhookFailing, eval_time: 6m}

  - name: a stuck sealer fires, and one that catches up does not
    interval: 1m
    input_series:
      - {series: 'holdkeeper_unsealed_seconds{job="a", instance="one"}', values: 1+60x5 0}
      - {series: 'holdkeeper_unsealed_seconds{job="b", instance="two"}', values: 3600 900 1 1 1 1 1}
    alert_rule_test:
      - {alertname: HoldkeeperSealerStuck, eval_time: 4m}
      - alertname: HoldkeeperSealerStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: sev-2, job: a}
            exp_annotations: {summary: Changes have waited too long to be sealed into the audit chain.}
      - {alertname: HoldkeeperSealerStuck, eval_time: 6m}
