# For `promtool test rules`. Each alert fires for the run "bad", and not for "good".
rule_files: [../ops/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'streamrl_seconds_since_progress{run="bad"}', values: 0+60x60}
      - {series: 'streamrl_seconds_since_progress{run="good"}', values: 5x60}
      - {series: 'streamrl_step{run="bad"}', values: 3x20}
      - {series: 'streamrl_planned_steps{run="bad"}', values: 50x20}
      - {series: 'streamrl_step{run="good"}', values: 29+1x20}
      - {series: 'streamrl_planned_steps{run="good"}', values: 50x20}
      - {series: 'streamrl_reward_variance{run="bad"}', values: 1x60}
      - {series: 'streamrl_reward_variance{run="good"}', values: 200x40 1x19}
      - {series: 'streamrl_tutor_modification_rate{run="bad"}', values: 0.99x60}
      - {series: 'streamrl_tutor_modification_rate{run="never"}', values: 0x60}
      - {series: 'streamrl_tutor_modification_rate{run="good"}', values: 0x60}
      - {series: 'streamrl_tutor_examined{run="bad"}', values: 500x60}
      - {series: 'streamrl_tutor_examined{run="never"}', values: 500x60}
      - {series: 'streamrl_tutor_examined{run="good"}', values: 3x60}
      - {series: 'streamrl_judge_failures_total{run="bad"}', values: 0+5x60}
      - {series: 'streamrl_judge_failures_total{run="good"}', values: 0+5x60}
      - {series: 'streamrl_judgments_total{run="bad"}', values: 0+100x60}
      - {series: 'streamrl_judgments_total{run="good"}', values: 0+1000x60}
      - {series: 'streamrl_weight_probes_total{run="bad",result="failed"}', values: _x30 1}
      - {series: 'streamrl_weight_probes_total{run="good",result="passed"}', values: 0+1x60}
      - {series: 'streamrl_disk_free_fraction{run="bad"}', values: 0.05x60}
      - {series: 'streamrl_disk_free_fraction{run="good"}', values: 0.5x60}
    promql_expr_test:
      - expr: count by (alertname, run) (ALERTS{alertstate="firing"})
        eval_time: 55m
        exp_samples:
          - {labels: '{alertname="StreamrlStalled",run="bad"}', value: 1}
          - {labels: '{alertname="StreamrlGone",run="bad"}', value: 1}
          - {labels: '{alertname="StreamrlVarianceCollapse",run="bad"}', value: 1}
          - {labels: '{alertname="StreamrlModificationRate",run="bad"}', value: 1}
          - {labels: '{alertname="StreamrlModificationRate",run="never"}', value: 1}
          - {labels: '{alertname="StreamrlJudgeFailures",run="bad"}', value: 1}
          - {labels: '{alertname="StreamrlWeightProbeFailed",run="bad"}', value: 1}
          - {labels: '{alertname="StreamrlDiskLow",run="bad"}', value: 1}
