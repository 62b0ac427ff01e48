global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Under compose. Elsewhere, use file_sd_configs with RUN/metrics/*.json.
  - job_name: streamrl
    dns_sd_configs:
      - names: [scheduler, rollout, judge, tutor, learner]
        type: A
        port: 9400
