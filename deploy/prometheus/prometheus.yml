# Works as it stands, or copy the rule file and the job into your own configuration.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: tailrace
    static_configs:
      # The admin port of each instance.
      - targets: ["127.0.0.1:8081"]
