# Each training job must have a `job` label of its own. Only its leader has most of these series.
groups:
  - name: ttp
    rules:
      - alert: TtpNoLeader
        expr: max by (job) (ttp_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no leading controller, so no fault is repaired."
      - alert: TtpJobGone
        expr: max by (job) (max_over_time(ttp_leader[30m])) unless max by (job) (ttp_leader)
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "No controller of {{ $labels.job }} answers. It has finished, stopped or died."
      - alert: TtpStalled
        expr: >
          sum by (job) (changes(ttp_step[10m])) == 0
          and max by (job) (ttp_job_stage{stage="training"}) == 1
          and max by (job) (ttp_step_duration_seconds) < 200
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has committed no step for 10 minutes."
      - alert: TtpRecoveryStuck
        expr: max by (job) (ttp_job_stage{stage="recovering"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has been recovering for 5 minutes. Its status page says what it waits for."
      - alert: TtpShrunk
        expr: sum by (job) (rate(ttp_lost_seconds_total{reason="shrunk"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} trains without some of its ranks."
      - alert: TtpLowGoodput
        expr: >
          1 - sum by (job) (increase(ttp_lost_seconds_total[1h]))
          / sum by (job) (increase(ttp_training_seconds_total[1h])) < 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has lost over a tenth of the last hour."
      - alert: TtpFrequentIncidents
        expr: sum by (job) (increase(ttp_incidents_total{cause!="planned"}[1h])) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has had over 10 incidents in an hour."
      - alert: TtpCheckpointOverdue
        expr: >
          time() - max by (job) (ttp_checkpoint_timestamp_seconds)
          > 3 * max by (job) (ttp_checkpoint_interval_seconds > 0) + 300
          and max by (job) (ttp_job_stage{stage="training"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has missed three checkpoints."
      - alert: TtpSparesUsedUp
        expr: max by (job) (ttp_spares{kind="node"}) == 0 and max by (job) (max_over_time(ttp_spares{kind="node"}[1d])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has no spare node left."
      - alert: TtpFailureBudgetSpent
        expr: min by (job) (ttp_failure_budget_remaining) == 0
        labels: {severity: warning}
        annotations:
          summary: "The next failure stops {{ $labels.job }}."
      - alert: TtpCertificateExpiring
        expr: min by (job, role) (ttp_certificate_expiry_timestamp_seconds) - time() < 3 * 86400
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.role }} certificate of {{ $labels.job }} expires within three days."
