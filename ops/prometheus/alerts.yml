groups:
  - name: streamrl
    rules:
      - alert: StreamrlStalled
        expr: max by (run) (streamrl_seconds_since_progress) > 900
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.run }} has not moved for 15 minutes; streamrl status names the stage."}

      # A finished run's scheduler may leave before its last step is scraped.
      - alert: StreamrlGone
        expr: |
          max by (run) (last_over_time(streamrl_step[1d]))
            unless on (run) streamrl_step
            unless on (run) (
              max by (run) (last_over_time(streamrl_step[1d])) >= max by (run) (last_over_time(streamrl_planned_steps[1d])) - 1
            )
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.run }} is unfinished, and its scheduler is gone."}

      - alert: StreamrlVarianceCollapse
        expr: max by (run) (streamrl_reward_variance) < 9
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Rewards in {{ $labels.run }} barely differ within groups, so there is little to learn."}

      - alert: StreamrlModificationRate
        expr: |
          (max by (run) (streamrl_tutor_modification_rate) < 0.02 or max by (run) (streamrl_tutor_modification_rate) > 0.9)
            and on (run) streamrl_tutor_examined >= 100
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The tutor of {{ $labels.run }} gives nearly the same answer for every prompt."}

      - alert: StreamrlJudgeFailures
        expr: |
          sum by (run) (rate(streamrl_judge_failures_total[10m])) / sum by (run) (rate(streamrl_judgments_total[10m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 1% of the judgments in {{ $labels.run }} fail; see criterion_scores.failure."}

      - alert: StreamrlWeightProbeFailed
        expr: max by (run) (max_over_time(streamrl_weight_probes_total{result="failed"}[1h])) > 0
        labels: {severity: critical}
        annotations: {summary: "A server of {{ $labels.run }} did not take up the published weights."}

      - alert: StreamrlDiskLow
        expr: min by (run) (streamrl_disk_free_fraction) < 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The disk that holds {{ $labels.run }} is over 90% full."}
