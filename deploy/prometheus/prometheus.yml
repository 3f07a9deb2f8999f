# For a Prometheus on the host of a master that has --metrics 0.0.0.0. Elsewhere, replace localhost.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: tensorferry-master
    static_configs:
      - targets: ["localhost:7421"]

  # The master lists the workers that have --metrics, each with the label `worker`.
  - job_name: tensorferry-workers
    http_sd_configs:
      - url: http://localhost:7421/targets
        refresh_interval: 10s
