global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: headrace
    authorization:
      credentials_file: /run/secrets/headrace-key  # a key with `metrics-only`
    static_configs:
      - targets: ["headrace:8000"]
