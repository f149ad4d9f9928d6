# Scrapes a whole fleet. Put your dashboard's address in both jobs.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # What ZooKeeper says of every service.
  - job_name: zklb-fleet
    static_configs:
      - targets: ["127.0.0.1:8080"]

  # The admin port of each server, listener and agent.
  - job_name: zklb
    http_sd_configs:
      - url: http://127.0.0.1:8080/targets
        refresh_interval: 15s
