global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  # One job_name for each training job, with all of its controllers as targets.
  - job_name: ttp
    static_configs:
      - targets: ["127.0.0.1:29401"]
