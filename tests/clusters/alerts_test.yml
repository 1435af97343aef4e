# For `promtool test rules`. Each job here has one thing wrong with it, but for the one called well.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'ttp_leader{job="well",instance="a"}', values: 1x90}
      - {series: 'ttp_leader{job="well",instance="b"}', values: 0x90}
      - {series: 'ttp_step{job="well"}', values: 0+60x90}
      - {series: 'ttp_step_duration_seconds{job="well"}', values: 1x90}
      - {series: 'ttp_job_stage{job="well",stage="training"}', values: 1x90}
      - {series: 'ttp_job_stage{job="well",stage="recovering"}', values: 0x90}
      - {series: 'ttp_training_seconds_total{job="well"}', values: 0+60x90}
      - {series: 'ttp_lost_seconds_total{job="well",reason="recovery"}', values: 0+1x90}
      - {series: 'ttp_lost_seconds_total{job="well",reason="shrunk"}', values: 0x90}
      - {series: 'ttp_incidents_total{job="well",cause="planned"}', values: 0+1x90}
      - {series: 'ttp_checkpoint_timestamp_seconds{job="well"}', values: 0+60x90}
      - {series: 'ttp_checkpoint_interval_seconds{job="well"}', values: 600x90}
      - {series: 'ttp_spares{job="well",kind="node"}', values: 0x90}
      - {series: 'ttp_failure_budget_remaining{job="well"}', values: 1x90}
      - {series: 'ttp_certificate_expiry_timestamp_seconds{job="well",role="processor"}', values: 1000000x90}

      - {series: 'ttp_leader{job="leaderless"}', values: 0x90}
      - {series: 'ttp_leader{job="gone"}', values: 1x70 stale}
      - {series: 'ttp_step{job="stalled"}', values: 7x90}
      - {series: 'ttp_step_duration_seconds{job="stalled"}', values: 1x90}
      - {series: 'ttp_job_stage{job="stalled",stage="training"}', values: 1x90}
      - {series: 'ttp_job_stage{job="stuck",stage="recovering"}', values: 1x90}
      - {series: 'ttp_lost_seconds_total{job="shrunk",reason="shrunk"}', values: 0+1x90}
      - {series: 'ttp_training_seconds_total{job="wasteful"}', values: 0+60x90}
      - {series: 'ttp_lost_seconds_total{job="wasteful",reason="recovery"}', values: 0+10x90}
      - {series: 'ttp_incidents_total{job="shaky",cause="hang"}', values: 0+1x90}
      - {series: 'ttp_job_stage{job="unsaved",stage="training"}', values: 1x90}
      - {series: 'ttp_checkpoint_timestamp_seconds{job="unsaved"}', values: 0x90}
      - {series: 'ttp_checkpoint_interval_seconds{job="unsaved"}', values: 600x90}
      - {series: 'ttp_spares{job="bare",kind="node"}', values: 1x9 0x80}
      - {series: 'ttp_failure_budget_remaining{job="spent"}', values: 0x90}
      - {series: 'ttp_certificate_expiry_timestamp_seconds{job="expiring",role="processor"}', values: 90000x90}
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="TtpNoLeader",job="leaderless"}', value: 1}
          - {labels: '{alertname="TtpJobGone",job="gone"}', value: 1}
          - {labels: '{alertname="TtpStalled",job="stalled"}', value: 1}
          - {labels: '{alertname="TtpRecoveryStuck",job="stuck"}', value: 1}
          - {labels: '{alertname="TtpShrunk",job="shrunk"}', value: 1}
          - {labels: '{alertname="TtpLowGoodput",job="wasteful"}', value: 1}
          - {labels: '{alertname="TtpFrequentIncidents",job="shaky"}', value: 1}
          - {labels: '{alertname="TtpCheckpointOverdue",job="unsaved"}', value: 1}
          - {labels: '{alertname="TtpSparesUsedUp",job="bare"}', value: 1}
          - {labels: '{alertname="TtpFailureBudgetSpent",job="spent"}', value: 1}
          - {labels: '{alertname="TtpCertificateExpiring",job="expiring"}', value: 1}
