global:
  scrape_interval: 10s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: tarry
    static_configs:
      - targets: ["tarry:8080"]
