# An example. Copy its three parts into your own configuration.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

scrape_configs:
  - job_name: warmpool # WarmpoolDown looks for this name.
    static_configs:
      - targets: ["127.0.0.1:7421"] # metrics.listen in warmpool's configuration.

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]
