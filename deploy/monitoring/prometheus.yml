# Scrapes one daemon that runs with `--http 127.0.0.1:7002`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts and the dashboard expect this name.
  - job_name: kvtier
    static_configs:
      - targets: ["127.0.0.1:7002"]
    # For a daemon with tokens_file: a token that has the monitor role.
    # authorization:
    #   credentials_file: monitor.token
    # For a daemon with TLS:
    # scheme: https
    # tls_config:
    #   ca_file: authority.crt
  # For a gateway. The alerts expect this name.
  # - job_name: kvtier-gateway
  #   static_configs:
  #     - targets: ["127.0.0.1:8080"]
  #   authorization:
  #     credentials_file: monitor.key
